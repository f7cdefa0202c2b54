//! Keeps the text of a completion's events, and makes those of a second stream look like the rest of the first.

use std::mem::take;

use serde_json::{Value, json};

const DONE: &[u8] = b"data: [DONE]\n\n";
/// The fields that are the same in all events of one stream.
const IDENTITY: [&str; 5] = ["id", "object", "created", "model", "system_fingerprint"];

#[derive(Default)]
pub struct Transcript {
    /// What the client has been sent of the answer.
    pub text: String,
    /// Counts the events that have carried something.
    pub parts: u64,
    /// Whether it has been sent more than text, such as a second choice, a call of a tool or the model's reasoning.
    pub is_mixed: bool,
    /// The error event of an instance that has failed, which is kept from the client.
    pub failure: Option<Vec<u8>>,
    pub is_done: bool,
    pub prompt_tokens: Option<u64>,
    identity: Option<Value>,
    /// The event that is not whole yet.
    event: Vec<u8>,
    /// The events from the finishing one on, with their text. They are held until the stream's end, so that a
    /// stream is either whole or can be continued.
    ending: Option<(Vec<u8>, String)>,
    seam: Option<Seam>,
}

/// Where a second stream joins the first.
#[derive(Clone, Default)]
pub struct Seam {
    /// How many tokens of the second stream's prompt are part of the answer.
    pub tokens: u64,
    /// The white space at the end of the answer that its prompt lacks, and that it may give again.
    pub trimmed: String,
}

fn text_of(choice: &mut Value) -> Option<&mut String> {
    let pointer = if choice.get("delta").is_some() { "/delta/content" } else { "/text" };
    match choice.pointer_mut(pointer)? {
        Value::String(text) => Some(text),
        _ => None,
    }
}

fn is_more_than_text(choice: &Value) -> bool {
    let is_empty = |value: &Value| {
        value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
    };
    let mut delta = choice["delta"].as_object().into_iter().flatten();
    choice["index"].as_u64().is_some_and(|index| index > 0)
        || delta.any(|(key, value)| {
            !(key == "role" || (key == "content" && value.is_string()) || is_empty(value))
        })
}

fn is_of_server(error: &Value) -> bool {
    error["code"].as_u64().map_or(error["type"] != "invalid_request_error", |code| code >= 500)
}

fn event_of(chunk: &Value) -> Vec<u8> {
    format!("data: {chunk}\n\n").into_bytes()
}

impl Transcript {
    /// Takes in lines of the stream, and returns what the client is to get now.
    pub fn take(&mut self, lines: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            self.event.extend_from_slice(line);
            let is_whole = [&b"\n\n"[..], b"\n\r\n"].iter().any(|end| self.event.ends_with(end));
            if is_whole && self.failure.is_none() {
                let event = take(&mut self.event);
                self.take_event(event, &mut output);
            }
        }
        output
    }

    fn take_event(&mut self, mut event: Vec<u8>, output: &mut Vec<u8>) {
        let lines = event.split(|&byte| byte == b'\n');
        let data =
            Vec::from_iter(lines.filter_map(|line| line.strip_prefix(b"data:"))).join(&b'\n');
        let (mut text, mut finishes) = (String::new(), false);
        match serde_json::from_slice::<Value>(&data) {
            _ if data.trim_ascii() == b"[DONE]" => {
                self.is_done = true;
                return output.extend([self.flush(), event].concat());
            }
            Ok(chunk) if !chunk["error"].is_null() => {
                if is_of_server(&chunk["error"]) {
                    return self.failure = Some(event);
                }
                self.is_mixed = true;
            }
            Ok(mut chunk @ Value::Object(_)) => {
                if self.seam.is_some() {
                    self.stitch(&mut chunk);
                    event = event_of(&chunk);
                }
                self.identity.get_or_insert_with(|| {
                    IDENTITY
                        .into_iter()
                        .filter_map(|key| Some((key, chunk.get(key)?.clone())))
                        .collect()
                });
                self.prompt_tokens =
                    chunk["usage"]["prompt_tokens"].as_u64().or(self.prompt_tokens);
                let is_unknown = !chunk["choices"].is_array() && chunk["usage"].is_null();
                let is_mixed = is_unknown || is_more_than_text(&chunk["choices"][0]);
                finishes = !chunk["choices"][0]["finish_reason"].is_null();
                text =
                    chunk.pointer_mut("/choices/0").and_then(text_of).map(take).unwrap_or_default();
                self.is_mixed |= is_mixed;
                self.parts += u64::from(is_mixed || finishes || !text.is_empty());
            }
            _ => self.is_mixed |= !data.is_empty(),
        }
        if self.is_mixed {
            output.extend(self.flush());
        } else if finishes {
            self.ending.get_or_insert_default();
        }
        let (events, sent) = match &mut self.ending {
            Some((events, held)) => (events, held),
            None => (output, &mut self.text),
        };
        events.extend(event);
        sent.push_str(&text);
    }

    fn stitch(&mut self, chunk: &mut Value) {
        let Some(Seam { tokens, trimmed }) = &mut self.seam else { return };
        for (key, value) in self.identity.iter().filter_map(Value::as_object).flatten() {
            chunk[key] = value.clone();
        }
        // Clients join the deltas' fields, so a second role would make it `assistantassistant`.
        if let Some(Value::Object(delta)) =
            chunk.pointer_mut("/choices/0/delta").filter(|_| self.identity.is_some())
        {
            delta.remove("role");
        }
        if let Some(text) =
            chunk.pointer_mut("/choices/0").and_then(text_of).filter(|text| !text.is_empty())
        {
            let alike = text.chars().zip(trimmed.chars()).take_while(|(one, other)| one == other);
            let repeated: usize = alike.map(|(own, _)| own.len_utf8()).sum();
            text.drain(..repeated);
            *trimmed = if text.is_empty() { trimmed.split_off(repeated) } else { String::new() };
        }
        let usage = &chunk["usage"];
        if let Some((prompt, completion)) =
            usage["prompt_tokens"].as_u64().zip(usage["completion_tokens"].as_u64())
        {
            let prompt = prompt.saturating_sub(*tokens);
            chunk["usage"]["prompt_tokens"] = prompt.into();
            chunk["usage"]["completion_tokens"] = (completion + *tokens).into();
            // The prompt was paid for on the first instance, whatever the second had cached.
            chunk["usage"].as_object_mut().map(|usage| usage.remove("prompt_tokens_details"));
        }
    }

    pub fn has_finished(&self) -> bool {
        self.is_done || self.ending.is_some()
    }

    pub fn held_bytes(&self) -> usize {
        self.text.len()
            + self.event.len()
            + self.ending.as_ref().map_or(0, |(events, _)| events.len())
    }

    /// Returns the whole events that have been held back.
    pub fn flush(&mut self) -> Vec<u8> {
        let (events, text) = self.ending.take().unwrap_or_default();
        self.text.push_str(&text);
        [events, self.failure.take().unwrap_or_default()].concat()
    }

    /// Returns all that has been held back.
    pub fn flush_all(&mut self) -> Vec<u8> {
        [self.flush(), take(&mut self.event)].concat()
    }

    /// Forgets what the client has not been sent, and expects a second stream.
    pub fn continue_at(&mut self, seam: Seam) {
        (self.event, self.ending, self.failure, self.seam) = (Vec::new(), None, None, Some(seam));
    }

    /// The last events of a stream that has all the tokens that it may have. `usage` has those of its prompt and
    /// of its answer.
    pub fn end_by_length(&self, is_chat: bool, usage: Option<(u64, u64)>) -> Vec<u8> {
        let mut chunk = self.identity.clone().unwrap_or_default();
        let (key, nothing) = if is_chat { ("delta", json!({})) } else { ("text", json!("")) };
        chunk["choices"] = json!([{"index": 0, key: nothing, "finish_reason": "length"}]);
        let mut events = event_of(&chunk);
        if let Some((prompt, completion)) = usage {
            chunk["choices"] = json!([]);
            chunk["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion});
            events.extend(event_of(&chunk));
        }
        [&events, DONE].concat()
    }
}

#[test]
fn a_stream_that_is_cut_at_any_byte_goes_on_with_no_text_lost_or_repeated() {
    let words = ["Él", " said", "\n", "\n", "no", " "];
    let stream = |id: &str, from: usize| {
        let delta =
            |delta: Value| json!({"id": id, "choices": [{"delta": delta, "finish_reason": null}]});
        let parts = words[from..].iter().map(|word| delta(json!({"content": word})));
        let usage = json!({"prompt_tokens": 10 + from, "completion_tokens": words.len() - from});
        let end = [
            json!({"id": id, "choices": [{"delta": {"content": "."}, "finish_reason": "stop"}]}),
            json!({"id": id, "choices": [], "usage": usage}),
        ];
        let all = [delta(json!({"role": "assistant"}))].into_iter().chain(parts).chain(end);
        [
            all.flat_map(|chunk| event_of(&chunk)).collect(),
            b": alive\r\n\r\n".to_vec(),
            DONE.to_vec(),
        ]
        .concat()
    };
    let whole = stream("first", 0);
    assert_eq!(Transcript::default().take(&whole), whole);
    for (cut, trims) in (0..whole.len()).flat_map(|cut| [(cut, false), (cut, true)]) {
        let mut transcript = Transcript::default();
        let mut sent = transcript.take(&whole[..cut]);
        let kept = if trims { transcript.text.trim_end() } else { &transcript.text }.to_owned();
        let from = (0..=words.len()).find(|&count| words[..count].concat() == kept).unwrap();
        transcript.continue_at(Seam {
            tokens: from as u64,
            trimmed: transcript.text[kept.len()..].into(),
        });
        let id = if sent.is_empty() { "first" } else { "second" };
        sent.extend(transcript.take(&stream(id, from)));
        let (mut client, text) = (Transcript::default(), String::from_utf8(sent).unwrap());
        client.take(text.as_bytes());
        assert_eq!(
            (&*client.text, client.prompt_tokens, client.is_done),
            ("Él said\n\nno .", Some(10), true),
            "{cut}"
        );
        let counts = ["second", "assistant", "\"stop\"", "\"completion_tokens\":6"]
            .map(|part| text.matches(part).count());
        assert_eq!(counts, [0, 1, 1, 1], "{text}");
    }
}
