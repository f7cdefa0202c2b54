//! Helpers that clip, capitalise and sort text for display.

/// The first `chars_max` characters of `text`, with an ellipsis if it has more.
pub fn clipped(text: &str, chars_max: usize) -> String {
    match text.char_indices().nth(chars_max) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The whole characters within the last `bytes_max` bytes of `text`.
pub fn end(text: &str, bytes_max: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes_max))..]
}

/// Gives a phrase a capital and a full stop.
pub fn sentence(phrase: &str) -> String {
    let mut letters = phrase.trim_end_matches('.').chars();
    let first: String = letters.next().into_iter().flat_map(char::to_uppercase).collect();
    format!("{first}{}.", letters.as_str())
}

/// A key by which `n9` comes before `n10`.
pub fn natural(name: &str) -> Vec<u8> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let padding =
        |run: &[u8]| if run[0].is_ascii_digit() { 20usize.saturating_sub(run.len()) } else { 0 };
    runs.flat_map(|run| std::iter::repeat_n(b'0', padding(run)).chain(run.iter().copied()))
        .collect()
}

/// One line without its colours, and without what a progress bar has written over.
pub fn as_on_terminal(line: &[u8]) -> String {
    let (line, mut plain) = (String::from_utf8_lossy(line), String::new());
    let mut letters = line.trim_end_matches('\n').chars();
    while let Some(letter) = letters.next() {
        if letter != '\x1b' {
            plain.push(letter);
            continue;
        }
        match letters.next() {
            Some('[') => _ = letters.find(|own| ('@'..='~').contains(own)),
            Some(']') if letters.find(|own| matches!(own, '\x07' | '\x1b')) == Some('\x1b') => {
                _ = letters.next()
            }
            Some('(' | ')') => _ = letters.next(),
            _ => {}
        }
    }
    crate::model::record::printable(
        plain.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default(),
    )
}

#[test]
fn no_character_is_cut() {
    assert_eq!([2, 3].map(|chars| clipped("aéb", chars)), ["aé…", "aéb"]);
    assert_eq!([2, 3, 9].map(|bytes| end("aéb", bytes)), ["b", "éb", "aéb"]);
}

#[test]
fn a_line_is_shown_as_a_terminal_would_leave_it() {
    let cases: [(&[u8], &str); 7] = [
        (b"\x1b[1;31mred\x1b[0m\tx\r\n", "red\tx"),
        (b" 10%\r 50%\r100%\r", "100%"),
        (b"\x1b]0;title\x07a\x1b]8;;url\x1b\\b\x1b(Bc", "abc"),
        (b"a\x00b\xff", "a\\u{0}b\u{fffd}"),
        (b"cut \x1b[3", "cut "),
        (b"done\r\x1b[K", "done"),
        (b"", ""),
    ];
    for (bytes, text) in cases {
        assert_eq!(as_on_terminal(bytes), text);
    }
}

#[test]
fn numbers_in_names_sort_by_their_value() {
    let mut names = ["n10", "gpu-2-b", "n9", "n", "gpu-10-a", "n09x"];
    names.sort_by_key(|name| natural(name));
    assert_eq!(names, ["gpu-2-b", "gpu-10-a", "n", "n9", "n09x", "n10"]);
}
