//! A request for a streamed completion, and the requests that continue it.

use hyper::body::Bytes;
use serde_json::{Map, Value, json};

/// The fields under which a longer prompt gives the rest of the same answer. Each server has fields of its own for
/// structured output, so all others rule that out.
const HARMLESS: [&str; 30] = [
    "model",
    "messages",
    "prompt",
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "repeat_penalty",
    "logit_bias",
    "chat_template_kwargs",
    "reasoning_effort",
    "parallel_tool_calls",
    "cache_prompt",
    "prompt_cache_key",
    "user",
    "safety_identifier",
    "service_tier",
    "priority",
];
const LIMITS: [&str; 2] = ["max_completion_tokens", "max_tokens"];

pub struct Generation(Map<String, Value>);

fn is_harmless(key: &str, value: &Value) -> bool {
    match (key, value) {
        (_, Value::Null) => true,
        ("n" | "best_of", count) => count == 1,
        ("response_format", format) => format["type"] == "text",
        ("tool_choice", choice) => choice == "none" || choice == "auto",
        ("tools" | "functions", Value::Array(all)) => all.is_empty(),
        ("echo" | "logprobs" | "store", flag) => flag == false,
        _ => HARMLESS.contains(&key),
    }
}

impl Generation {
    /// Reads a request's body. An error says why no other instance could continue its stream.
    pub fn parse(body: &[u8]) -> Result<Generation, String> {
        let mut fields: Map<String, Value> =
            serde_json::from_slice(body).map_err(|_| "it is not JSON")?;
        if let Some((key, _)) = fields.iter().find(|(key, value)| !is_harmless(key, value)) {
            return Err(format!("it has `{}`", remuster_core::text::end(key, 64)));
        }
        if let Some(Value::Array(prompts)) = fields.get("prompt")
            && let [only @ Value::String(_)] = &prompts[..]
        {
            fields.insert("prompt".into(), only.clone());
        }
        let last = fields.get("messages").and_then(|all| all.as_array()?.last());
        match (last, fields.get("prompt")) {
            // Servers differ on whether they continue such a message, or answer it.
            (Some(last), None) if last["role"] == "assistant" => {
                Err("its last message is the assistant's".into())
            }
            (Some(_), None) | (None, Some(Value::String(_))) => Ok(Generation(fields)),
            _ => Err("it has neither messages nor one prompt of text".into()),
        }
    }

    pub fn is_chat(&self) -> bool {
        !self.0.contains_key("prompt")
    }

    pub fn wants_usage(&self) -> bool {
        self.0.get("stream_options").is_some_and(|options| options["include_usage"] == true)
    }

    pub fn tokens_max(&self) -> Option<u64> {
        LIMITS.iter().find_map(|key| self.0.get(*key)?.as_u64())
    }

    /// The request for what follows `text`, in at most `tokens_max` tokens.
    pub fn after(&self, text: &str, tokens_max: Option<u64>) -> Bytes {
        Value::Object(self.fields_after(text, tokens_max)).to_string().into()
    }

    /// A request for one token after `text`, whose reply says how long its prompt was.
    pub fn measuring(&self, text: &str) -> Bytes {
        let mut fields = self.fields_after(text, Some(1));
        fields.insert("stream_options".into(), json!({"include_usage": true}));
        Value::Object(fields).to_string().into()
    }

    fn fields_after(&self, text: &str, tokens_max: Option<u64>) -> Map<String, Value> {
        let mut fields = self.0.clone();
        if let Some(count) = tokens_max {
            fields
                .remove(LIMITS[0])
                .is_some()
                .then(|| fields.insert(LIMITS[0].into(), count.into()));
            fields.insert(LIMITS[1].into(), count.into());
        }
        if let Some(Value::String(prompt)) = fields.get_mut("prompt") {
            prompt.push_str(text);
        } else if let Some(Value::Array(all)) =
            fields.get_mut("messages").filter(|_| !text.is_empty())
        {
            // llama.cpp continues such a message by itself. vLLM and SGLang need these two fields.
            all.push(json!({"role": "assistant", "content": text}));
            fields.insert("continue_final_message".into(), true.into());
            fields.insert("add_generation_prompt".into(), false.into());
        }
        fields
    }
}

#[test]
fn only_plain_text_is_continued() {
    let chat =
        |more: &str| format!(r#"{{"messages": [{{"role": "user", "content": "a"}}]{more}}}"#);
    let cases = [
        (chat(r#", "n": 1, "tools": [], "stop": ["x"], "grammar": null, "logprobs": false"#), None),
        (r#"{"prompt": ["a"], "response_format": {"type": "text"}}"#.into(), None),
        (chat(r#", "n": 2"#), Some("it has `n`")),
        (chat(r#", "tools": [{}]"#), Some("it has `tools`")),
        (chat(r#", "response_format": {"type": "json_object"}"#), Some("it has `response_format`")),
        (chat(r#", "guided_regex": "a+""#), Some("it has `guided_regex`")),
        (r#"{"prompt": "a", "echo": true}"#.into(), Some("it has `echo`")),
        (
            r#"{"prompt": ["a", "b"]}"#.into(),
            Some("it has neither messages nor one prompt of text"),
        ),
        (
            r#"{"messages": [{"role": "assistant"}]}"#.into(),
            Some("its last message is the assistant's"),
        ),
    ];
    for (body, obstacle) in cases {
        assert_eq!(Generation::parse(body.as_bytes()).err().as_deref(), obstacle, "{body}");
    }
}
