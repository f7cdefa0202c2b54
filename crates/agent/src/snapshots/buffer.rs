//! The memory that holds one rank's piece of a snapshot.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, fallocate};

use super::memory;
use crate::page::MemoryFile;

/// Data is read and sent in chunks that stay in the processor's cache.
pub const CHUNK_BYTES: usize = 256 << 10;
/// Memory is taken in steps, so that others who take some meanwhile are noticed.
const GROWTH_BYTES: u64 = 64 << 20;

static SERIAL: AtomicU64 = AtomicU64::new(1);
/// The size of all of this process's buffers.
static HELD: AtomicU64 = AtomicU64::new(0);

pub fn bytes_held() -> u64 {
    HELD.load(Relaxed)
}

/// A file with no name. It is not in `/dev/shm`, which is small in containers, and it vanishes with the agent.
pub struct Buffer {
    /// Tells a rank whether it has mapped this buffer already, since paths are used again.
    pub serial: u64,
    file: MemoryFile,
}

impl Buffer {
    pub fn new() -> io::Result<Buffer> {
        Ok(Buffer {
            serial: SERIAL.fetch_add(1, Relaxed),
            file: MemoryFile::new("remuster-snapshot")?,
        })
    }

    pub fn path(&self) -> String {
        self.file.path()
    }

    pub fn capacity(&self) -> u64 {
        self.file.length()
    }

    /// Takes memory for at least `bytes`, unless the job might then run short of it. This blocks.
    pub fn reserve(&self, bytes: u64, caution: u64) -> io::Result<()> {
        // The slack is for what grows from step to step, such as a history of losses.
        let wanted = (bytes + bytes / 256).next_multiple_of(CHUNK_BYTES as u64);
        let mut capacity = self.capacity();
        while capacity < bytes {
            let step = GROWTH_BYTES.min(wanted - capacity);
            memory::check_room(wanted - capacity, caution)?;
            fallocate(self.file.as_file(), FallocateFlags::empty(), capacity, step)?;
            HELD.fetch_add(step, Relaxed);
            capacity += step;
        }
        Ok(())
    }

    pub fn read(&self, chunk: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.as_file().read_exact_at(chunk, offset)
    }

    pub fn write(&self, chunk: &[u8], offset: u64) -> io::Result<()> {
        self.file.as_file().write_all_at(chunk, offset)
    }

    /// The checksum of the first `length` bytes. This blocks.
    pub fn checksum(&self, length: u64) -> io::Result<u32> {
        let (mut hasher, mut chunk) = (crc32fast::Hasher::new(), vec![0; CHUNK_BYTES]);
        for (offset, size) in chunks(length) {
            self.read(&mut chunk[..size], offset)?;
            hasher.update(&chunk[..size]);
        }
        Ok(hasher.finalize())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Closing frees nothing while a rank has the file mapped, and truncating would kill one that writes.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(self.file.as_file(), hole, 0, self.capacity());
        HELD.fetch_sub(self.capacity(), Relaxed);
    }
}

/// The offset and the size of each chunk of `length` bytes.
pub fn chunks(length: u64) -> impl Iterator<Item = (u64, usize)> {
    (0..length)
        .step_by(CHUNK_BYTES)
        .map(move |offset| (offset, CHUNK_BYTES.min((length - offset) as usize)))
}
