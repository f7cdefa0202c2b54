//! The two little-endian CRC-32s before a record in a log of tasks.
//!
//! The first covers the record's offset, the second checksum and the header. With it a reader can
//! skip output unread, and can find the next record after damage, even if a task has printed a log.
//! The second covers the record's bytes.

use super::HEADER_BYTES;

/// The version of the log format that has checksums.
pub const VERSION: u8 = 3;
pub const BYTES: usize = 8;

fn of_header(framed: &[u8], offset: u64) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_le_bytes());
    hasher.update(&framed[4..BYTES + HEADER_BYTES]);
    hasher.finalize().to_le_bytes()
}

/// Writes the checksums into the first bytes of `framed`, whose rest is a record that is to be written at
/// `offset`.
pub fn fill_in(framed: &mut [u8], offset: u64) {
    let second = crc32fast::hash(&framed[BYTES + HEADER_BYTES..]);
    framed[4..BYTES].copy_from_slice(&second.to_le_bytes());
    let first = of_header(framed, offset);
    framed[..4].copy_from_slice(&first);
}

/// Checks `head`, which is the checksums and the header that were found at `offset`.
pub fn header_is_intact(head: &[u8], offset: u64) -> bool {
    head[..4] == of_header(head, offset)
}

pub fn bytes_are_intact(head: &[u8], bytes: &[u8]) -> bool {
    head[4..BYTES] == crc32fast::hash(bytes).to_le_bytes()
}
