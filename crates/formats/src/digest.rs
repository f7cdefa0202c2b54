//! Hashes and keys. As text, they are in lower-case hexadecimal.

use std::num::NonZeroU32;

use ring::digest::{Context, SHA256, digest};
use ring::pbkdf2;

/// This many rounds take some tens of milliseconds. Changing it would invalidate stored digests.
const STRETCH_ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(text: &str) -> String {
    hex(digest(&SHA256, text.as_bytes()).as_ref())
}

/// The first `N` bytes of a SHA-256 over length-prefixed parts, so that their boundaries count too.
pub fn of_parts<'a, const N: usize>(parts: impl IntoIterator<Item = &'a [u8]>) -> [u8; N] {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    let digest = context.finish();
    std::array::from_fn(|at| digest.as_ref()[at])
}

/// A digest that is slow to compute, so that guessing the `secret` from it is slow too.
pub fn stretched(salt: &[u8], secret: &[u8]) -> [u8; 32] {
    let mut key = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, STRETCH_ROUNDS, salt, secret, &mut key);
    key
}

#[test]
fn it_is_the_standard_digest() {
    assert_eq!(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}
