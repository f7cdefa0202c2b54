//! Files in memory that ranks share with the agent. They need no disk, and vanish with it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use remuster_core::Signal;
use rustix::fs::{MemfdFlags, memfd_create};

// These three match `python/remuster/_rank.py`.
const PAGE_BYTES: usize = 88;
pub const STACK_SIGNAL: Signal = Signal(57);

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
        page.set(10, agent)?;
        Ok(page)
    }

    fn set(&self, index: u64, word: u64) -> io::Result<()> {
        self.0.0.write_all_at(&word.to_ne_bytes(), index * 8)
    }

    /// Clears the counters of a rank that is parked, and so is not writing them.
    pub fn begin_epoch(&self) -> io::Result<()> {
        let words = self.words();
        self.set(4, words.resumed_from + words.steps)?;
        [3, 5, 6, 7, 9].into_iter().try_for_each(|index| self.set(index, 0))?;
        self.clear_stack();
        Ok(())
    }

    pub fn path(&self) -> String {
        self.0.path()
    }

    pub fn words(&self) -> Words {
        let mut bytes = [0; PAGE_BYTES];
        if self.0.0.read_exact_at(&mut bytes, 0).is_err() {
            return Words::default();
        }
        let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
        Words {
            pid: word(0) as u32,
            uses_torch: word(1) != 0,
            exiting: word(2) != 0 && word(2) == word(0) && word(9) == 0,
            steps: word(3),
            resumed_from: word(4),
            first_beat: Duration::from_nanos(word(5)),
            last_beat: Duration::from_nanos(word(6)),
            own_time: Duration::from_nanos(word(7)),
            raised: (word(9) != 0).then(|| Duration::from_nanos(word(9))),
        }
    }

    /// Timing a rank's own work puts a hook on one of its parameters, so it is done only on request.
    pub fn ask_for_own_time(&self) -> io::Result<()> {
        self.set(8, 1)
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
