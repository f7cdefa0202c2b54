//! Finds the values of `--token VALUE`, `--token=VALUE`, `TOKEN=VALUE` and `token: VALUE` in a
//! command, also within a word that is a shell's script.

/// The endings of the names of secret flags. A bare `KEY` is left out, since `--text-key` names a column.
const FLAG_ENDINGS: [&str; 11] = [
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "APIKEY",
    "API_KEY",
    "ACCESS_KEY",
    "SECRET_KEY",
    "PRIVATE_KEY",
    "WANDB_KEY",
];

/// A word of a command, or a part of one.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    /// The index of the command's word that holds the piece. `start` is its offset within that word.
    pub word: usize,
    pub start: usize,
    pub text: &'a str,
    /// Whether a shell expands the piece: it is in a script, and has no single quotes around it.
    is_expanded: bool,
}

pub fn values(command: &[impl AsRef<str>]) -> Vec<Piece<'_>> {
    let mut found = candidates(command);
    found.retain(|piece| piece.is_literal());
    found
}

/// The names of the variables that stand where a secret would, as in `--token $T`.
pub fn variables(command: &[impl AsRef<str>]) -> impl Iterator<Item = &str> {
    let references = candidates(command).into_iter().filter_map(|own| own.text.strip_prefix('$'));
    references.map(|name| name.trim_matches(['(', '{', '}', ')']))
}

fn candidates(command: &[impl AsRef<str>]) -> Vec<Piece<'_>> {
    let whole = |(word, text)| Piece { word, start: 0, text, is_expanded: false };
    let mut found = Vec::new();
    scan(command.iter().map(AsRef::as_ref).enumerate().map(whole).collect(), &mut found);
    found
}

fn scan<'a>(pieces: Vec<Piece<'a>>, found: &mut Vec<Piece<'a>>) {
    let (mut awaits_value, mut before) = (false, "");
    for piece in pieces {
        let text = piece.text;
        if awaits_value && !is_flag(text) {
            found.push(piece);
        }
        // This matches curl's `-u bob:password`, but not docker's `-u 1000:1000`.
        if let ("-u" | "--user", Some((_, password))) = (before, text.split_once(':'))
            && password.parse::<u32>().is_err()
        {
            found.push(piece.part(text.len() - password.len(), password.len()));
        }
        let (name, value) = text.split_once('=').unwrap_or((text, ""));
        // A word with whitespace, such as `TOKEN=a b`, is a script, and is scanned below.
        if is_secret(name) && (text.starts_with('-') || !text.contains(char::is_whitespace)) {
            let value = piece.part(text.len() - value.len(), value.len());
            found.extend((!value.text.starts_with(['"', '\''])).then_some(value));
        }
        if text.contains(is_break) {
            scan(piece.split(), found);
        }
        // A word that ends in a colon is a header's name, or a key in JSON.
        let key = text.strip_suffix(':').map(|key| if key.is_empty() { before } else { key });
        awaits_value = text == "Bearer"
            || key.is_some_and(is_secret)
            || (value.is_empty() && is_secret(name) && text.contains(['-', '=']));
        before = text;
    }
}

fn is_break(c: char) -> bool {
    c.is_whitespace() || "\"';&|".contains(c)
}

fn is_secret(name: &str) -> bool {
    let flag = name.to_ascii_uppercase().replace('-', "_");
    let is_variable =
        flag == name && ["_KEY", "_PASS", "_PWD"].iter().any(|end| name.ends_with(end));
    (is_variable || FLAG_ENDINGS.iter().any(|ending| flag.ends_with(ending)))
        && !name.contains(is_break)
}

/// Whether `text` is a flag rather than a key in URL-safe base64, which may also start with a dash.
fn is_flag(text: &str) -> bool {
    let is_name = |name: &str| name.len() <= 2 || !name.contains(|c: char| c.is_ascii_uppercase());
    text.starts_with("--") || text.strip_prefix('-').is_some_and(is_name)
}

impl<'a> Piece<'a> {
    fn part(self, start: usize, length: usize) -> Piece<'a> {
        Piece { start: self.start + start, text: &self.text[start..start + length], ..self }
    }

    /// Whether it is a value, and not a variable, a path or a tokenizer's special token.
    fn is_literal(self) -> bool {
        let text = self.text;
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let name = text.strip_prefix('$').map(|name| name.trim_matches(['(', '{', '}', ')']));
        let is_reference = match self.is_expanded {
            true => text.starts_with(['$', '`', '<', '>']),
            false => name.is_some_and(is_name),
        };
        // A key in base64 may start with a slash too, but has capitals and no dot.
        let is_path = text.starts_with('/')
            && (text.contains('.') || !text.contains(|c: char| c.is_ascii_uppercase() || c == '+'));
        let is_token = |(open, close)| text.starts_with(open) && text.ends_with(close);
        !(text.is_empty()
            || is_reference
            || is_path
            || is_token(('<', '>'))
            || is_token(('[', ']')))
    }

    /// Splits the piece into words as a shell would. Quoted text is one word, and an empty piece is put
    /// wherever no value can follow.
    fn split(self) -> Vec<Piece<'a>> {
        let (mut pieces, mut at) = (Vec::new(), 0);
        while let Some(first) = self.text[at..].chars().next() {
            let (rest, after) = (&self.text[at..], at + first.len_utf8());
            let is_quote = matches!(first, '"' | '\'');
            if let Some(length) = is_quote.then(|| self.text[after..].find(first)).flatten() {
                pieces.push(Piece { is_expanded: first == '"', ..self.part(after, length) });
                at = after + length + 1;
            } else if is_break(first) {
                let ends = ";&|".contains(first) || (!is_quote && self.text[..at].ends_with('='));
                pieces.extend(ends.then(|| self.part(at, 0)));
                at = after;
            } else {
                let word = rest.split(is_break).next().unwrap_or_default();
                let piece = Piece { is_expanded: true, ..self.part(at, word.len()) };
                pieces.extend((word != "\\").then_some(piece));
                at += word.len();
            }
        }
        pieces
    }
}
