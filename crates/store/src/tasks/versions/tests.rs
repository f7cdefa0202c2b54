use remuster_core::Time;

use super::*;
use crate::log::{BEGIN, Record, Source, Writer};
use crate::tasks::{Agenda, commands, forget_commands, plan};

/// A command is a letter for its line, and perhaps a digit for its directory and variables.
struct Spelled;

impl Fingerprinter for Spelled {
    fn next(&mut self, _: u32, command: &str) -> Fingerprint {
        let mut own = Fingerprint { work: [0; 16], line: [command.bytes().next().unwrap_or(0); 8] };
        own.work[..command.len()].copy_from_slice(command.as_bytes());
        own
    }
}

struct Job(tempfile::TempDir);

impl Job {
    fn new() -> Job {
        Job(tempfile::tempdir().unwrap())
    }

    fn list(&self) -> PathBuf {
        self.0.path().join("tasks")
    }

    /// Runs the tasks in `words`, and returns those that were left to run. One with `?` does not begin, and
    /// one with `!` does not end.
    fn run(&self, words: &str) -> String {
        let (list, logs) = (self.list(), self.0.path().join("logs"));
        let words: Vec<&str> = words.split_whitespace().collect();
        let tasks = words.iter().map(|word| (0, word.trim_end_matches(['?', '!'])));
        replace(&list, &logs, tasks, || Spelled).unwrap();
        plan(&list, &logs, 0, false).unwrap();
        let (agenda, mut ran) = (Agenda::open(&list).unwrap(), Vec::new());
        let mut writer = Writer::for_tasks(&logs, "node").resume();
        for task in (0..).map_while(|at| agenda.task(at).ok()) {
            let records: &[&[u8]] = match words[task.number as usize].chars().last() {
                Some('?') => &[],
                Some('!') => &[BEGIN],
                _ => &[BEGIN, b"=0"],
            };
            for bytes in records.iter().map(|bytes| bytes.to_vec()) {
                let source = Source::Result { rank: task.id };
                writer.append(&Record { time: Time(0), attempt: 0, source, bytes }).unwrap();
            }
            ran.push(task.command);
        }
        forget_commands(&list).unwrap();
        ran.join(" ")
    }
}

#[test]
fn a_task_is_done_until_another_version_of_it_begins() {
    let cases: [(&[&str], &str); 14] = [
        (&["a b a", "c a a a b"], "c a"),
        (&["a b", "", "b", "b a"], ""),
        (&["a1 b", "a2 b"], "a2"),
        (&["a1 b", "a2 b", "a1 b"], "a1"),
        (&["a1 b1", "a2! b2?", "a1 b1"], "a1"),
        (&["a1 b1", "b2", "a1 b1"], "b1"),
        (&["a1 b1", "b2", "b2", "b2", "a1"], ""),
        (&["a1", "a2?", "a1", "a2", "a1"], "a1"),
        (&["a1", "a2", "a1?", "a2"], ""),
        (&["a b", "c b", "a b"], "a"),
        (&["a b", "c? b", "a b"], ""),
        (&["a b", "b", "b c!", "b", "a b"], "a"),
        (&["a", "c?", "c", "a"], "a"),
        (&["a b?", "b", "a b"], ""),
    ];
    for (lists, left) in cases {
        let job = Job::new();
        let ran: Vec<String> = lists.iter().map(|list| job.run(list)).collect();
        assert_eq!(ran.last().unwrap(), left, "{lists:?}");
    }
}

#[test]
fn an_ended_job_keeps_no_command_and_still_knows_its_tasks() {
    let job = Job::new();
    job.run("a1 b1");
    assert_eq!(commands(&job.list()).unwrap(), [(0, String::new()), (0, String::new())]);
    plan(&job.list(), "no logs".as_ref(), 0, false).unwrap();
    assert!(Agenda::open(&job.list()).unwrap().task(0).is_err());
    let cases = [
        ("a1 b1", Likeness::SameWork),
        ("a1 b2", Likeness::SameLines),
        ("b1 a1", Likeness::Other),
        ("a1", Likeness::Other),
        ("a1 b1 c1", Likeness::Other),
    ];
    for (words, likeness) in cases {
        let tasks = words.split(' ').map(|word| (0, word));
        assert_eq!(compare(&job.list(), tasks, || Spelled).unwrap(), likeness, "{words}");
    }
}

#[test]
fn fuzz_damaged_versions_never_give_a_task_the_result_of_another() {
    let sample = Job::new();
    sample.run("a b");
    let whole = fs::read(path(&sample.list())).unwrap();
    remuster_fuzz::bytes(20, &[&whole], |bytes| {
        let job = Job::new();
        job.run("a b");
        fs::write(path(&job.list()), bytes).unwrap();
        assert_eq!(job.run("c a"), if bytes == whole { "c" } else { "c a" });
    });
    fs::remove_file(path(&sample.list())).unwrap();
    assert_eq!(sample.run("c a"), "c a");
}
