//! Files in memory that ranks share with the agent. They need no disk, and vanish with it.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::record::Checkpoint;
use rustix::fs::{MemfdFlags, memfd_create};

// These match `python/remuster/_rank.py`.
const PATH_OFFSET: usize = 192;
const PAGE_BYTES: usize = PATH_OFFSET + 4096;
pub const STACK_SIGNAL: Signal = Signal(57);

#[derive(Clone, Copy)]
enum Word {
    Pid,
    UsesTorch,
    Exiting,
    Steps,
    ResumedFrom,
    FirstBeat,
    LastBeat,
    OwnTime,
    OwnTimeWanted,
    Raised,
    Agent,
    Final,
    Signal,
    SignalAt,
    Writing,
    WroteAt,
    MustResume,
    Resumed,
    WaitingSince,
    SavedAt,
    FirstSavedAt,
    SavedWhole,
    SavedBeforeSteps,
    SignalSteps,
}

/// Times are on the monotonic clock.
#[derive(Clone, Copy, Default)]
pub struct Words {
    /// The rank's Python process, which may be below a shell.
    pub pid: u32,
    pub uses_torch: bool,
    pub exiting: bool,
    pub steps: u64,
    pub resumed_from: u64,
    pub first_beat: Duration,
    pub last_beat: Duration,
    pub own_time: Duration,
    /// When an exception ended the script. Its traceback then stands in place of a stack.
    pub raised: Option<Duration>,
    pub error_is_final: bool,
    /// The last SIGTERM or SIGINT that the script has handled, and when.
    pub handled: Option<(Signal, Duration)>,
    pub steps_at_signal: u64,
    /// It is writing a checkpoint.
    pub writing: bool,
    pub wrote_at: Duration,
    pub resumed: bool,
    pub saved_before_steps: bool,
    pub waiting_since: Option<Duration>,
    /// Changes with [`Page::checkpoint`].
    pub saved: (u64, bool),
}

const STACK_BYTES_MAX: u64 = 32 << 10;

pub struct MemoryFile(File);

impl MemoryFile {
    pub fn new(name: &str) -> io::Result<MemoryFile> {
        Ok(MemoryFile(memfd_create(name, MemfdFlags::CLOEXEC)?.into()))
    }

    /// Any process of this user can open this, so nothing needs to be inherited.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub fn contents(&self) -> Vec<u8> {
        std::fs::read(self.path()).unwrap_or_default()
    }

    /// Each writer needs a descriptor of its own to append with.
    pub fn appender(&self) -> io::Result<File> {
        File::options().append(true).open(self.path())
    }

    pub fn length(&self) -> u64 {
        self.0.metadata().map_or(0, |metadata| metadata.len())
    }
}

/// A few counters that a rank's Python writes, followed by its latest stack.
pub struct Page(MemoryFile);

impl Page {
    /// `agent` tells the training API where the agent listens.
    pub fn new(agent: u64) -> io::Result<Page> {
        let file = MemoryFile::new("remuster-rank")?;
        file.0.set_len(PAGE_BYTES as u64)?;
        let page = Page(file);
        page.set(Word::Agent, agent)?;
        Ok(page)
    }

    fn set(&self, word: Word, value: u64) -> io::Result<()> {
        self.0.0.write_all_at(&value.to_ne_bytes(), word as u64 * 8)
    }

    /// The first `N` bytes, or zeros if they cannot be read.
    fn read<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        let _ = self.0.0.read_exact_at(&mut bytes, 0);
        bytes
    }

    /// Tells a rank that is about to start what it has to resume from.
    pub fn expect_resumption(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let path =
            &checkpoint.path.as_bytes()[..checkpoint.path.len().min(PAGE_BYTES - PATH_OFFSET - 1)];
        self.0.0.write_all_at(path, PATH_OFFSET as u64)?;
        self.set(Word::FirstSavedAt, checkpoint.first_written_at_ns)?;
        self.set(Word::SavedWhole, checkpoint.whole.into())?;
        self.set(Word::MustResume, 1)
    }

    pub fn allow_writes(&self) {
        let _ = self.set(Word::MustResume, 0);
    }

    /// The newest that the rank has written, unless it is noting another just now.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        let bytes = self.read::<PAGE_BYTES>();
        let path = CStr::from_bytes_until_nul(&bytes[PATH_OFFSET..]).ok()?;
        Some(Checkpoint {
            path: path.to_string_lossy().into_owned(),
            written_at_ns: Some(value(&bytes, Word::SavedAt)).filter(|&at| at != 0)?,
            first_written_at_ns: value(&bytes, Word::FirstSavedAt),
            whole: value(&bytes, Word::SavedWhole) != 0,
        })
    }

    /// Clears the counters of a rank that is parked, and so is not writing them.
    pub fn begin_generation(&self) -> io::Result<()> {
        let words = self.words();
        self.set(Word::ResumedFrom, words.resumed_from + words.steps)?;
        let cleared = [
            Word::Steps,
            Word::FirstBeat,
            Word::LastBeat,
            Word::OwnTime,
            Word::Raised,
            Word::Signal,
        ];
        cleared.into_iter().try_for_each(|word| self.set(word, 0))?;
        self.clear_stack();
        Ok(())
    }

    pub fn path(&self) -> String {
        self.0.path()
    }

    pub fn words(&self) -> Words {
        let bytes = self.read::<PATH_OFFSET>();
        let number = |word| value(&bytes, word);
        let flag = |word| number(word) != 0;
        let time = |word| Duration::from_nanos(number(word));
        let (pid, signal) = (number(Word::Pid), Signal(number(Word::Signal) as i32));
        Words {
            pid: pid as u32,
            uses_torch: flag(Word::UsesTorch),
            exiting: pid != 0 && number(Word::Exiting) == pid && !flag(Word::Raised),
            steps: number(Word::Steps),
            resumed_from: number(Word::ResumedFrom),
            first_beat: time(Word::FirstBeat),
            last_beat: time(Word::LastBeat),
            own_time: time(Word::OwnTime),
            raised: flag(Word::Raised).then(|| time(Word::Raised)),
            error_is_final: flag(Word::Final),
            handled: flag(Word::Signal).then(|| (signal, time(Word::SignalAt))),
            steps_at_signal: number(Word::SignalSteps),
            writing: flag(Word::Writing),
            wrote_at: time(Word::WroteAt),
            resumed: flag(Word::Resumed),
            saved_before_steps: flag(Word::SavedBeforeSteps),
            waiting_since: flag(Word::WaitingSince).then(|| time(Word::WaitingSince)),
            saved: (number(Word::SavedAt), flag(Word::SavedWhole)),
        }
    }

    /// Timing a rank's own work puts a hook on one of its parameters, so it is done only on request.
    pub fn ask_for_own_time(&self) -> io::Result<()> {
        self.set(Word::OwnTimeWanted, 1)
    }

    pub fn clear_stack(&self) {
        if self.words().raised.is_none() {
            let _ = self.0.0.set_len(PAGE_BYTES as u64);
        }
    }

    pub fn stack_length(&self) -> u64 {
        self.0.length().saturating_sub(PAGE_BYTES as u64)
    }

    pub fn stack(&self) -> String {
        let mut bytes = vec![0; self.stack_length().min(STACK_BYTES_MAX) as usize];
        let length = self.0.0.read_at(&mut bytes, PAGE_BYTES as u64).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    }
}

fn value(page: &[u8], word: Word) -> u64 {
    u64::from_ne_bytes(page.as_chunks().0[word as usize])
}
