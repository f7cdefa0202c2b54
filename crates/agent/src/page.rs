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
const PATH_OFFSET: usize = 256;
const REPORT_OFFSET: usize = PATH_OFFSET + 4096;
const REPORT_BYTES_MAX: usize = 256 << 10;
const PAGE_BYTES: usize = REPORT_OFFSET + REPORT_BYTES_MAX;
/// The value of `Answered` for the report that a rank leaves when it exits with an error.
const LAST_REPORT: u64 = u64::MAX;
pub const STACK_SIGNAL: Signal = Signal(57);

#[derive(Clone, Copy)]
enum Field {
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
    Ended,
    InExitHandlers,
    HandledUntil,
    Inspector,
    Asked,
    Answered,
    ReportBytes,
    PeersAwaited,
}

/// A copy of the counters in a rank's [`Page`]. Times are on the monotonic clock.
#[derive(Clone, Copy, Default)]
pub struct Counters {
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
    /// Whether the rank is writing a checkpoint.
    pub writing: bool,
    pub wrote_at: Duration,
    pub resumed: bool,
    pub saved_before_steps: bool,
    pub waiting_since: Option<Duration>,
    /// The time and completeness of the newest checkpoint. It changes whenever [`Page::checkpoint`] does.
    pub saved: (u64, bool),
    /// When an exception that nothing caught ended the script.
    pub ended: Option<Duration>,
    pub in_exit_handlers: bool,
    /// The script went on to its end after every traceback that it printed before this time.
    pub handled_until: Duration,
    /// The thread that answers [`Page::ask`], or 0.
    pub inspector: u32,
    /// Since when the rank has stood still with a collective outstanding.
    pub awaits_peers_since: Option<Duration>,
}

/// A crash lists every thread, and the main one last.
const STACK_BYTES_MAX: u64 = 256 << 10;

pub struct MemoryFile(File);

impl MemoryFile {
    pub fn new(name: &str) -> io::Result<MemoryFile> {
        Ok(MemoryFile(memfd_create(name, MemfdFlags::CLOEXEC)?.into()))
    }

    /// Returns a path that any process of this user can open, so that no descriptor has to be inherited.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub fn as_file(&self) -> &File {
        &self.0
    }

    pub fn contents(&self) -> Vec<u8> {
        std::fs::read(self.path()).unwrap_or_default()
    }

    /// Opens the file for appending. Each writer needs a descriptor of its own.
    pub fn appender(&self) -> io::Result<File> {
        File::options().append(true).open(self.path())
    }

    pub fn length(&self) -> u64 {
        self.0.metadata().map_or(0, |metadata| metadata.len())
    }
}

/// A few counters that a rank's Python writes, then its inspector's report, and then the stacks that signals have
/// had written.
pub struct Page(MemoryFile);

impl Page {
    /// Creates a page. `agent` is the id of the socket on which the agent listens for the training API.
    pub fn new(agent: u64) -> io::Result<Page> {
        let file = MemoryFile::new("remuster-rank")?;
        file.0.set_len(PAGE_BYTES as u64)?;
        let page = Page(file);
        page.set(Field::Agent, agent)?;
        Ok(page)
    }

    fn set(&self, field: Field, value: u64) -> io::Result<()> {
        self.0.0.write_all_at(&value.to_ne_bytes(), field as u64 * 8)
    }

    /// The first `N` bytes, or zeros if they cannot be read.
    fn read<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        let _ = self.0.0.read_exact_at(&mut bytes, 0);
        bytes
    }

    /// Tells a rank that is about to start what it has to resume from.
    pub fn expect_resumption(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let path = &checkpoint.path.as_bytes()
            [..checkpoint.path.len().min(REPORT_OFFSET - PATH_OFFSET - 1)];
        self.0.0.write_all_at(path, PATH_OFFSET as u64)?;
        self.set(Field::FirstSavedAt, checkpoint.first_written_at_ns)?;
        self.set(Field::SavedWhole, checkpoint.whole.into())?;
        self.set(Field::MustResume, 1)
    }

    pub fn allow_writes(&self) {
        let _ = self.set(Field::MustResume, 0);
    }

    /// The newest checkpoint that the rank has written. It is `None` while the rank is updating that record.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        let bytes = self.read::<REPORT_OFFSET>();
        let path = CStr::from_bytes_until_nul(&bytes[PATH_OFFSET..]).ok()?;
        Some(Checkpoint {
            path: path.to_string_lossy().into_owned(),
            written_at_ns: Some(value(&bytes, Field::SavedAt)).filter(|&at| at != 0)?,
            first_written_at_ns: value(&bytes, Field::FirstSavedAt),
            whole: value(&bytes, Field::SavedWhole) != 0,
        })
    }

    /// Clears the counters of a rank that is parked, and so is not writing them.
    pub fn begin_generation(&self) -> io::Result<()> {
        let words = self.words();
        self.set(Field::ResumedFrom, words.resumed_from + words.steps)?;
        let cleared = [
            Field::Steps,
            Field::FirstBeat,
            Field::LastBeat,
            Field::OwnTime,
            Field::Raised,
            Field::Signal,
            Field::PeersAwaited,
        ];
        cleared.into_iter().try_for_each(|field| self.set(field, 0))?;
        self.clear_stack();
        Ok(())
    }

    pub fn path(&self) -> String {
        self.0.path()
    }

    pub fn words(&self) -> Counters {
        let bytes = self.read::<PATH_OFFSET>();
        let number = |field| value(&bytes, field);
        let flag = |field| number(field) != 0;
        let time = |field| Duration::from_nanos(number(field));
        let (pid, signal) = (number(Field::Pid), Signal(number(Field::Signal) as i32));
        Counters {
            pid: pid as u32,
            uses_torch: flag(Field::UsesTorch),
            exiting: pid != 0 && number(Field::Exiting) == pid && !flag(Field::Raised),
            steps: number(Field::Steps),
            resumed_from: number(Field::ResumedFrom),
            first_beat: time(Field::FirstBeat),
            last_beat: time(Field::LastBeat),
            own_time: time(Field::OwnTime),
            raised: flag(Field::Raised).then(|| time(Field::Raised)),
            error_is_final: flag(Field::Final),
            handled: flag(Field::Signal).then(|| (signal, time(Field::SignalAt))),
            steps_at_signal: number(Field::SignalSteps),
            writing: flag(Field::Writing),
            wrote_at: time(Field::WroteAt),
            resumed: flag(Field::Resumed),
            saved_before_steps: flag(Field::SavedBeforeSteps),
            waiting_since: flag(Field::WaitingSince).then(|| time(Field::WaitingSince)),
            saved: (number(Field::SavedAt), flag(Field::SavedWhole)),
            ended: flag(Field::Ended).then(|| time(Field::Ended)),
            in_exit_handlers: flag(Field::InExitHandlers),
            handled_until: time(Field::HandledUntil),
            inspector: number(Field::Inspector) as u32,
            awaits_peers_since: flag(Field::PeersAwaited).then(|| time(Field::PeersAwaited)),
        }
    }

    /// Timing a rank's own work puts a hook on one of its parameters, so it is done only on request.
    pub fn ask_for_own_time(&self) -> io::Result<()> {
        self.set(Field::OwnTimeWanted, 1)
    }

    /// Asks the inspector for a report, which it writes once it is woken.
    pub fn ask(&self) {
        let _ = self.set(Field::Asked, value(&self.read::<PATH_OFFSET>(), Field::Asked) + 1);
    }

    /// The answer to the last question, or the report that the rank has left at its exit.
    pub fn answer(&self) -> Option<Vec<u8>> {
        let fields = self.read::<PATH_OFFSET>();
        let answered = value(&fields, Field::Answered);
        if answered == 0 || ![LAST_REPORT, value(&fields, Field::Asked)].contains(&answered) {
            return None;
        }
        let mut bytes = vec![0; REPORT_BYTES_MAX.min(value(&fields, Field::ReportBytes) as usize)];
        self.0.0.read_exact_at(&mut bytes, REPORT_OFFSET as u64).ok().map(|()| bytes)
    }

    pub fn has_last_report(&self) -> bool {
        value(&self.read::<PATH_OFFSET>(), Field::Answered) == LAST_REPORT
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

fn value(page: &[u8], field: Field) -> u64 {
    u64::from_ne_bytes(page.as_chunks().0[field as usize])
}
