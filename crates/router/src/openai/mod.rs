//! Continues a completion's stream on another instance, if its own has failed.
//!
//! The second instance gets the request with the text so far as part of its prompt. An event is not always one
//! token, so the instance itself is asked how many tokens that text has.

mod generation;
mod transcript;

use std::pin::pin;
use std::rc::Rc;

use hyper::body::{Bytes, Frame};
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH};
use hyper::http::{request, response};
use remuster_core::model::service::Sighting;
use remuster_core::model::time::Span;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use self::generation::Generation;
use self::transcript::{Seam, Transcript};
use crate::body::{Held, Reply};
use crate::claim::Claim;
use crate::exchange::{Begun, exchange};
use crate::health::Outcome;
use crate::pool::Pool;
use crate::refusal::Refusal;
use crate::stage_request::{StageRequest, note_fall};
use crate::stream::{self, Flow, Frames};
use crate::suspicion::History;

/// A word that is one token in every vocabulary, and that no model repeats with no space before it.
const ONE_TOKEN: &str = "The";

/// What it takes to send a request again with another body.
#[derive(Clone)]
struct Sender {
    pool: Rc<Pool>,
    stage: usize,
    head: request::Parts,
}

struct Completion {
    /// The current instance's stream, or `None` once the client has had all.
    flow: Option<Flow>,
    transcript: Transcript,
    sender: Sender,
    body: Held,
    history: History,
    /// When the last token came, and the instance's progress by then. It is `None` once that has been looked into.
    stalled_since: Option<(Instant, u64)>,
    /// When the current instance last gave a token, if it has.
    token_at: Option<Instant>,
}

pub fn reply(mut flow: Flow, mut head: request::Parts, body: Held, history: History) -> Reply {
    let (pool, instance) = (flow.claim.pool.clone(), &flow.claim.instance);
    if !instance.spec.path.as_deref().unwrap_or(head.uri.path()).ends_with("/completions") {
        return stream::reply(&pool, true, flow);
    }
    head.headers.remove(ACCEPT_ENCODING);
    let sender = Sender { pool: pool.clone(), stage: instance.stage, head };
    flow.is_interpreted = true;
    let (flow, transcript) = (Some(flow), Transcript::default());
    stream::reply(
        &pool,
        true,
        Completion { flow, transcript, sender, body, history, stalled_since: None, token_at: None },
    )
}

impl Frames for Completion {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Refusal> {
        while self.flow.is_some() {
            let output = match self.read_in_time().await {
                Ok(Some(lines)) => self.take(&lines)?,
                Err(why) if !self.transcript.is_done => self.go_on(why).await?,
                Ok(None)
                    if !(self.transcript.has_finished() || self.transcript.is_mixed)
                        && self.transcript.parts > 0 =>
                {
                    self.go_on(Refusal::lost("the reply has ended before it was finished".into()))
                        .await?
                }
                _ => {
                    self.flow = None;
                    self.transcript.flush_all()
                }
            };
            if !output.is_empty() {
                return Ok(Some(Frame::data(output.into())));
            }
        }
        Ok(None)
    }
}

impl Completion {
    /// Only tokens count against the timeouts here, and no keep-alive does.
    async fn read_in_time(&mut self) -> Result<Option<Bytes>, Refusal> {
        let Some(flow) = &self.flow else { return Ok(None) };
        let (service, instance) = (self.sender.pool.service(), flow.claim.instance.clone());
        let (since, limit, refusal): (_, _, fn(String) -> Refusal) = match self.token_at {
            Some(at) => {
                (at, service.requests.deadline.min(2 * service.hang_timeout), Refusal::lost)
            }
            None => (flow.sent_at, service.requests.deadline, Refusal::overdue),
        };
        timeout_at(since + limit, self.read()).await.unwrap_or_else(|_| {
            Err(refusal(format!("{} has given no token for {}", instance.target.name, Span(limit))))
        })
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Refusal> {
        let Some(flow) = &mut self.flow else { return Ok(None) };
        if self.transcript.failure.is_some() {
            flow.claim.conclude(Outcome::Failure);
            return Err(Refusal::lost(format!(
                "{} has failed within its reply",
                flow.claim.instance.target.name
            )));
        }
        let (service, instance, route) =
            (self.sender.pool.service(), flow.claim.instance.clone(), flow.claim.route);
        let patience = service.early_hang_timeout.unwrap_or(service.hang_timeout);
        let mut next = pin!(flow.next());
        while let Some((since, progress)) = self.stalled_since {
            tokio::select! {
                biased;
                frame = &mut next => return Ok(frame?.map(|frame| frame.into_data().unwrap_or_default())),
                () = sleep_until(since + patience) => {}
            }
            let current = instance.record(route).progress.get();
            self.stalled_since = (current != progress).then(|| (Instant::now(), current));
            if let (None, Ok(generation)) =
                (self.stalled_since, Generation::parse(&self.body.bytes))
            {
                let claim = Claim::new(&self.sender.pool, &instance, route, false);
                tokio::task::spawn_local(self.sender.clone().test(claim, generation.measuring("")));
            }
        }
        Ok(next.await?.map(|frame| frame.into_data().unwrap_or_default()))
    }

    fn take(&mut self, lines: &[u8]) -> Result<Vec<u8>, Refusal> {
        let (parts, limit) =
            (self.transcript.parts, self.sender.pool.service().requests.body_bytes_max);
        let output = self.transcript.take(lines);
        if let Some(Flow { claim, .. }) =
            self.flow.as_ref().filter(|_| self.transcript.parts > parts)
        {
            claim.note_progress();
            claim.conclude(Outcome::Success);
            self.token_at = Some(Instant::now());
            self.stalled_since = Some((Instant::now(), claim.record().progress.get()));
        }
        if self.transcript.held_bytes() as u64 > limit {
            (self.transcript.text, self.transcript.is_mixed) = (String::new(), true);
        }
        match self.transcript.held_bytes() as u64 > limit {
            true => Err(Refusal::lost(format!("the reply has an event of over {limit} bytes"))),
            false => Ok(output),
        }
    }

    /// Has another instance continue the stream, which has broken off for `why`. Returns what the client is to get
    /// at once.
    async fn go_on(&mut self, why: Refusal) -> Result<Vec<u8>, Refusal> {
        let (requests, flow) = (self.sender.pool.service().requests.clone(), self.flow.take());
        let flow = flow.filter(|_| why.is_lost() && requests.replay).ok_or(why.clone())?;
        note_fall(&mut self.history, &flow.claim, flow.sent_at, Instant::now() + requests.deadline);
        (self.history.avoided, self.history.preferred) =
            (Some(flow.claim.instance.target.serial), None);
        self.history.refused_by.clear();
        (self.stalled_since, self.token_at) = (None, None);
        drop(flow);
        let failure = self.transcript.failure.take();
        match (self.resume().await, failure) {
            (Ok(output), _) => {
                self.sender.pool.traffic.borrow_mut().continued += 1;
                Ok(output)
            }
            // The instance's own error says more than the router could.
            (Err(_), Some(event)) => {
                self.sender.pool.traffic.borrow_mut().cut += 1;
                Ok(event)
            }
            (Err(obstacle), None) => {
                Err(why.because(&format!("it cannot be continued, as {obstacle}")))
            }
        }
    }

    async fn resume(&mut self) -> Result<Vec<u8>, String> {
        let generation = Generation::parse(&self.body.bytes)?;
        if self.transcript.is_mixed {
            return Err("it has more than text".into());
        }
        let text = self.transcript.text.clone();
        let (mut kept, mut prompt_tokens, mut tokens) = (&text[..], 0, 0);
        if !text.is_empty() {
            prompt_tokens = self.measure(&generation, "").await?.0;
            if generation.is_chat() {
                kept = self.check_prefill(&generation, prompt_tokens, &text).await?;
            }
            tokens = self.measure(&generation, kept).await?.0.saturating_sub(prompt_tokens);
        }
        let tokens_left = generation.tokens_max().map(|max| max.saturating_sub(tokens));
        if tokens_left == Some(0) {
            let usage = generation.wants_usage().then_some((prompt_tokens, tokens));
            return Ok(self.transcript.end_by_length(generation.is_chat(), usage));
        }
        let (head, begun, claim) = self.send(generation.after(kept, tokens_left), true).await?;
        self.transcript.continue_at(Seam { tokens, trimmed: text[kept.len()..].into() });
        match begun {
            Begun::Streaming(source, first) => {
                let mut flow = Flow::new(&head, first, source, claim, Instant::now());
                flow.is_interpreted = true;
                self.flow = Some(flow).filter(Flow::may_be_continued);
                self.flow
                    .as_ref()
                    .map(|_| Vec::new())
                    .ok_or("the next instance gave no stream".into())
            }
            Begun::Whole(whole) => {
                let output = self.transcript.take(&whole.bytes);
                let is_whole = self.transcript.has_finished();
                is_whole
                    .then(|| [output, self.transcript.flush()].concat())
                    .ok_or("the next instance gave no stream".into())
            }
        }
    }

    /// Finds out whether the server continues a last message of the assistant's. Others answer it in a new turn,
    /// ignore it, or repeat it. Returns `text` as the server will take it, since some trim it.
    async fn check_prefill<'a>(
        &mut self,
        generation: &Generation,
        prompt_tokens: u64,
        text: &'a str,
    ) -> Result<&'a str, String> {
        let (with_word, answer) = self.measure(generation, ONE_TOKEN).await?;
        if with_word != prompt_tokens + 1 || answer.starts_with(ONE_TOKEN) {
            return Err("the server does not continue a message".into());
        }
        let trims = text.ends_with(char::is_whitespace)
            && self.measure(generation, &format!("{ONE_TOKEN}\n")).await?.0 == with_word;
        Ok(if trims { text.trim_end() } else { text })
    }

    /// How many tokens the prompt has with `text` at its end, and the token that follows.
    async fn measure(
        &mut self,
        generation: &Generation,
        text: &str,
    ) -> Result<(u64, String), String> {
        let mut reply = Transcript::default();
        if let (_, Begun::Whole(whole), _) = self.send(generation.measuring(text), false).await? {
            reply.take(&whole.bytes);
            reply.flush();
        }
        Ok((reply.prompt_tokens.ok_or("the server does not count tokens")?, reply.text))
    }

    async fn send(
        &mut self,
        body: Bytes,
        may_stream: bool,
    ) -> Result<(response::Parts, Begun, Claim), String> {
        let (now, head) = (Instant::now(), self.sender.head_for(&body));
        let request = StageRequest { may_stream, ..self.sender.request(&head, &body, now) };
        let (head, begun, claim) =
            request.run(&mut self.history, now).await.map_err(Refusal::into_message)?;
        // That instance now has the prompt in its cache.
        self.history.preferred = Some(claim.instance.target.serial);
        match head.status.is_success() {
            true => Ok((head, begun, claim)),
            false => {
                Err(format!("{} has answered {}", claim.instance.target.name, head.status.as_u16()))
            }
        }
    }
}

impl Sender {
    fn head_for(&self, body: &Bytes) -> request::Parts {
        let mut head = self.head.clone();
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        head
    }

    fn request<'a>(
        &'a self,
        head: &'a request::Parts,
        body: &'a Bytes,
        now: Instant,
    ) -> StageRequest<'a> {
        let deadline = now + self.pool.service().requests.deadline;
        StageRequest {
            pool: &self.pool,
            stage: self.stage,
            head,
            body,
            may_stream: false,
            deadline,
        }
    }

    /// Asks an instance whose streams have all stalled for one token. If none comes, it is stuck.
    async fn test(self, claim: Claim, body: Bytes) {
        let (now, head, service) = (Instant::now(), self.head_for(&body), self.pool.service());
        let (request, progress) =
            (self.request(&head, &body, now).request(&claim, 1), claim.record().progress.get());
        let patience = service.early_hang_timeout.unwrap_or(service.hang_timeout);
        if timeout(patience, exchange(&claim, request, now, true)).await.is_err()
            && claim.record().progress.get() == progress
            && claim.instance.blocked.get() == 0
            && claim.instance.is_ready()
        {
            self.pool.sight(&claim.instance, Sighting::Stuck);
        }
    }
}
