//! Keeps the environment's secrets out of what is stored.

use std::borrow::Cow;
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};

const SECRET_WORDS: [&str; 8] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "KEY", "CREDENTIALS", "AUTH"];
/// Shorter values, such as `true`, would blank out ordinary text.
const SECRET_BYTES_MIN: usize = 8;

pub struct Redactor(Option<AhoCorasick>);

impl Redactor {
    pub fn from_environment() -> Redactor {
        Redactor::new(std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        }))
    }

    fn new(variables: impl Iterator<Item = (String, String)>) -> Redactor {
        let mut secrets: Vec<String> = Vec::new();
        for (name, value) in variables {
            let name = name.to_ascii_uppercase();
            let secret =
                name.split('_').any(|part| SECRET_WORDS.iter().any(|word| part.ends_with(word)));
            if secret && !(value.starts_with('/') && Path::new(&value).exists()) {
                // Output is handled a line at a time.
                secrets.extend(value.lines().map(str::to_owned));
            }
            secrets.extend(url_password(&value).map(str::to_owned));
        }
        secrets.retain(|secret| secret.len() >= SECRET_BYTES_MIN);
        let build =
            || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&secrets).ok();
        Redactor((!secrets.is_empty()).then(build).flatten())
    }

    pub fn apply<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        match &self.0 {
            Some(secrets) if secrets.is_match(bytes) => Cow::Owned(
                secrets.replace_all_bytes(bytes, &vec!["[redacted]"; secrets.patterns_len()]),
            ),
            _ => Cow::Borrowed(bytes),
        }
    }

    pub fn text(&self, bytes: &[u8]) -> String {
        String::from_utf8_lossy(&self.apply(bytes)).into_owned()
    }
}

fn url_password(value: &str) -> Option<&str> {
    let authority = value.split_once("://")?.1.split('/').next()?;
    Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
}

#[test]
fn secrets_go_and_ordinary_values_stay() {
    let cases = [
        ("HF_TOKEN", "hf_abcdefgh", "[redacted]"),
        ("wandb_apikey", "0123456789", "[redacted]"),
        ("PGPASSWORD", "swordfish", "[redacted]"),
        ("DATABASE_URL", "postgres://me:swordfish@db/x", "postgres://me:[redacted]@db/x"),
        ("TLS_KEY", "first line\nsecond line", "[redacted]\n[redacted]"),
        ("TOKENIZERS_PARALLELISM", "sometimes", "sometimes"),
        ("USE_AUTH", "true", "true"),
        ("KEY_FILE", "/proc/self/stat", "/proc/self/stat"),
    ];
    for (name, value, stored) in cases {
        let redactor = Redactor::new([(name.to_owned(), value.to_owned())].into_iter());
        assert_eq!(redactor.text(value.as_bytes()), stored, "{name}");
    }
}
