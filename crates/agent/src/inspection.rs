//! Finds out where one rank is.
//!
//! The rank's inspector thread is asked first, since it interrupts nothing. If there is none, or the main thread
//! keeps the interpreter's lock from it, a signal has `faulthandler` write the main thread's stack. Forked workers
//! always get that signal, one at a time, because they write to the same file.

use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::inspection::{Inspection, Thread};
use serde::Deserialize;

use crate::clock::Now;
use crate::page::{Page, STACK_SIGNAL};
use crate::process;
use crate::redact::Redactor;

/// This is SIGURG, which a thread that does not wait for it ignores.
const ASK_SIGNAL: Signal = Signal(23);
/// Reading the flight recorder takes tens of milliseconds, and many times that on a busy machine.
const INSPECTOR_TIMEOUT: Duration = Duration::from_millis(1500);
const SIGNAL_TIMEOUT: Duration = Duration::from_millis(300);
/// The whole of an inspection ends after this long, well before the controller would ask again.
const TIMEOUT: Duration = Duration::from_secs(3);

/// What has been learned of a rank.
#[derive(Clone, Default, Deserialize)]
pub struct Findings {
    /// The main thread's stack.
    pub stack: String,
    #[serde(flatten)]
    pub inspection: Option<Inspection>,
}

impl Findings {
    pub fn of_page(page: &Page) -> Option<Findings> {
        serde_json::from_slice(&page.answer()?).ok()
    }

    pub fn redacted(mut self, redactor: &Redactor) -> Findings {
        let inspection = self.inspection.iter_mut().flat_map(|own| {
            let threads =
                own.threads.iter_mut().flat_map(|thread| [&mut thread.name, &mut thread.stack]);
            let calls = own.groups.iter_mut().flat_map(|group| &mut group.calls);
            threads.chain(calls.map(|call| &mut call.line)).chain([&mut own.handling])
        });
        for text in inspection.chain([&mut self.stack]) {
            *text = redactor.shortened(text.as_bytes());
        }
        self
    }
}

/// An inspection that is under way.
pub struct Inquiry {
    pub findings: Findings,
    python: u32,
    /// The processes that have yet to be signalled, the last first.
    queue: Vec<u32>,
    awaited: Awaited,
    began_at: Duration,
    asked_at: Duration,
}

enum Awaited {
    Nothing,
    Inspector,
    /// Stacks are written piecemeal, so one is taken as whole once its length stays the same for a tick.
    Stack {
        pid: u32,
        length: u64,
    },
}

impl Inquiry {
    /// `signalled` are the processes that may be signalled for a stack, which may include `python` itself.
    pub fn begin(page: &Page, python: u32, mut signalled: Vec<u32>, now: Now) -> Inquiry {
        let inspector = page.words().inspector;
        if inspector != 0 {
            page.ask();
            process::signal_thread(python, inspector, ASK_SIGNAL);
        }
        signalled.reverse();
        Inquiry {
            findings: Findings::default(),
            python,
            queue: signalled,
            awaited: if inspector == 0 { Awaited::Nothing } else { Awaited::Inspector },
            began_at: now.awake,
            asked_at: now.awake,
        }
    }

    /// Takes in what has been written, and asks for more. Returns whether the inspection is over.
    pub fn advance(&mut self, page: &Page, now: Now) -> bool {
        let waited = now.since(self.asked_at);
        match &mut self.awaited {
            Awaited::Nothing => {}
            Awaited::Inspector => match Findings::of_page(page) {
                Some(findings) => {
                    self.findings = findings;
                    self.queue.retain(|&pid| pid != self.python);
                }
                None if waited < INSPECTOR_TIMEOUT && page.words().inspector != 0 => return false,
                None => {}
            },
            Awaited::Stack { pid, length } => {
                let before = std::mem::replace(length, page.stack_length());
                if (before != *length || before == 0) && waited < SIGNAL_TIMEOUT {
                    return false;
                }
                let pid = *pid;
                self.note(pid, page.stack());
                page.clear_stack();
            }
        }
        self.awaited = Awaited::Nothing;
        // An uncaught exception's traceback has the stacks' place.
        while let Some(pid) = self
            .queue
            .pop()
            .filter(|_| now.since(self.began_at) < TIMEOUT && page.words().raised.is_none())
        {
            // The signal would kill a process that does not expect it.
            if process::catches(pid, STACK_SIGNAL) {
                process::signal_thread(pid, pid, STACK_SIGNAL);
                (self.awaited, self.asked_at) = (Awaited::Stack { pid, length: 0 }, now.awake);
                return false;
            }
            self.note(pid, String::new());
        }
        true
    }

    fn note(&mut self, pid: u32, stack: String) {
        if pid == self.python {
            self.findings.stack = stack;
        } else if let Some(stat) = process::stat(pid).filter(|stat| stat.state != 'Z') {
            let worker = Thread { name: format!("Process {}", stat.name), stack };
            self.findings.inspection.get_or_insert_default().threads.push(worker);
        }
    }
}
