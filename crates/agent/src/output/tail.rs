//! The end of a stream, and the other facts about it that diagnosis needs.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use remuster_core::diagnosis::traceback;

use crate::clock::monotonic;
use crate::redact::{CUT, Redactor};

/// Holds a chained traceback through PyTorch and a framework, with a C++ backtrace after it.
const TAIL_BYTES: usize = 32 << 10;
/// A line that repeats this many times, ignoring its numbers, comes from a loop.
const LOOP_REPEATS: usize = 3;
const SHAPES_MAX: usize = 32;

#[derive(Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    /// When the stream was last written to, on the monotonic clock.
    pub printed_at: Option<Duration>,
    pub traceback_at: Option<Duration>,
    pub loops: bool,
    shapes: VecDeque<u64>,
}

impl Tail {
    pub fn take_in(&mut self, lines: &[u8]) {
        let kept = &lines[lines.len().saturating_sub(TAIL_BYTES)..];
        self.bytes.drain(..(self.bytes.len() + kept.len()).saturating_sub(TAIL_BYTES));
        self.bytes.extend(kept);
        self.printed_at = Some(monotonic());
        if memchr::memmem::find(kept, traceback::HEADER.as_bytes()).is_some() {
            self.traceback_at = self.printed_at;
        }
        if !self.loops {
            lines
                .split(|byte| b"\r\n".contains(byte))
                .filter(|line| !line.is_empty())
                .take(SHAPES_MAX)
                .for_each(|line| self.note_shape(line));
        }
    }

    fn note_shape(&mut self, line: &[u8]) {
        let mut hasher = DefaultHasher::new();
        line.iter()
            .filter(|byte| byte.is_ascii_alphabetic())
            .take(64)
            .for_each(|&byte| hasher.write_u8(byte));
        let shape = hasher.finish();
        self.shapes.push_front(shape);
        self.shapes.truncate(SHAPES_MAX);
        // Separator lines and banners repeat too, but have no numbers.
        let counts = line.iter().any(u8::is_ascii_digit);
        self.loops |=
            counts && self.shapes.iter().filter(|&&other| other == shape).count() >= LOOP_REPEATS;
    }

    pub fn bytes(&mut self) -> &[u8] {
        self.bytes.make_contiguous()
    }

    pub fn redacted(&mut self, redactor: &Redactor) -> String {
        let mut bytes = self.bytes().to_vec();
        bytes.retain(|&byte| byte != CUT as u8);
        if self.bytes.len() == TAIL_BYTES {
            bytes.insert(0, CUT as u8);
        }
        redactor.shortened(&bytes)
    }
}
