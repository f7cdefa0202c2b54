//! A seeded fuzzer that needs no nightly compiler, and so runs with the other tests.
//!
//! It damages samples in ways that suit text and binary formats alike, and is not guided by
//! coverage. `REMUSTER_FUZZ=1000 cargo test fuzz` tries a thousand times as many inputs.

use std::panic::{self, AssertUnwindSafe};

use fastrand::Rng;

const INPUT_BYTES_MAX: usize = 1 << 16;
const MARKS: &[u8] = b"\0\t\n\r\x1b\x7f\x80\xff \"#'(),-./:;=@[\\]{|}&*!+019eE";
const WORDS: [&str; 14] = [
    "-1",
    "256",
    "65536",
    "4294967295",
    "4294967296",
    "9223372036854775807",
    "18446744073709551616",
    "00000000000000000000000000000000000001",
    "1e308",
    "NaN",
    "é",
    "İ",
    "\u{feff}",
    "🙂",
];

/// Calls `test` with each sample, and then with `cases` damaged ones. A panic shows its input.
pub fn bytes(cases: u64, samples: &[impl AsRef<[u8]>], mut test: impl FnMut(&[u8])) {
    let factor = std::env::var("REMUSTER_FUZZ").map_or(Ok(1), |text| text.parse());
    let cases = cases * factor.expect("REMUSTER_FUZZ is a whole number");
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    let damaged = (0..cases).map(|seed| damaged(&mut Rng::with_seed(seed), &samples));
    for input in samples.iter().map(|sample| sample.to_vec()).chain(damaged) {
        if let Err(why) = panic::catch_unwind(AssertUnwindSafe(|| test(&input))) {
            eprintln!("the input was b\"{}\"", input.escape_ascii());
            panic::resume_unwind(why);
        }
    }
}

pub fn text(cases: u64, samples: &[impl AsRef<[u8]>], mut test: impl FnMut(&str)) {
    bytes(cases, samples, |input| test(&String::from_utf8_lossy(input)));
}

fn damaged(rng: &mut Rng, samples: &[&[u8]]) -> Vec<u8> {
    let mut input = samples[rng.usize(..samples.len())].to_vec();
    for _ in 0..1 << rng.u8(..4) {
        let from = rng.usize(..=input.len());
        let longest = 1 << rng.u8(..7);
        let to = input.len().min(from + rng.usize(..=longest));
        let (end, piece) = match rng.u8(..9) {
            0 => (to, Vec::new()),
            1 => (input.len(), Vec::new()),
            2 => (to, (from..to).map(|_| rng.u8(..)).collect()),
            3 | 4 => (to.min(from + 1), vec![MARKS[rng.usize(..MARKS.len())]]),
            5 => (if rng.bool() { from } else { to }, WORDS[rng.usize(..WORDS.len())].into()),
            6 => (from, input[from..to].repeat(1 << rng.u8(..9))),
            7 => {
                let number = (1u64 << rng.u8(..64)).wrapping_add(rng.u64(..3)).wrapping_sub(1);
                (input.len().min(from + 8), number.to_le_bytes().into())
            }
            _ => {
                let other = samples[rng.usize(..samples.len())];
                let start = rng.usize(..=other.len());
                (to, other[start..rng.usize(start..=other.len())].to_vec())
            }
        };
        input.splice(from..end, piece);
        input.truncate(INPUT_BYTES_MAX);
    }
    input
}

#[test]
fn a_planted_bug_is_found() {
    let careless = |input: &str| drop(input.parse::<u32>().map(|number| number.strict_add(1)));
    assert!(panic::catch_unwind(|| text(2000, &["12"], careless)).is_err());
}
