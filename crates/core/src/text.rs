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
    // A name such as `train-worker-0` stays as it is.
    if phrase.split(' ').next().is_some_and(|word| word.contains(|c: char| c.is_ascii_digit())) {
        return format!("{}.", letters.as_str());
    }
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

/// Text without the escape sequences that colour it or move a terminal's cursor.
pub fn without_colours(text: &str) -> String {
    let (mut letters, mut plain) = (text.chars(), String::new());
    while let Some(letter) = letters.next() {
        if letter != '\x1b' {
            plain.push(letter);
            continue;
        }
        match letters.next() {
            Some('[') => _ = letters.find(|own| ('@'..='~').contains(own)),
            Some('\n') => plain.push('\n'),
            // A sequence that is never ended takes no more than its line with it.
            Some(']') => match letters.find(|own| matches!(own, '\x07' | '\x1b' | '\n')) {
                Some('\x1b') => _ = letters.next(),
                Some('\n') => plain.push('\n'),
                _ => {}
            },
            Some('(' | ')') => _ = letters.next(),
            _ => {}
        }
    }
    plain
}

/// Text for a headline or a table's cell: on one line, and without colours.
pub fn one_line(text: &str) -> String {
    let plain = without_colours(text).replace("\r\n", " ").replace(['\n', '\r', '\t'], " ");
    crate::model::record::printable(&plain)
}

/// One line without its colours, and without what a progress bar has written over.
pub fn as_on_terminal(line: &[u8]) -> String {
    let plain = without_colours(String::from_utf8_lossy(line).trim_end_matches('\n'));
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

#[test]
fn colours_are_dropped_and_the_lines_around_them_kept() {
    assert_eq!(without_colours("\x1b[35mOSError\x1b[0m: a\n\x1b]0;cut\nb"), "OSError: a\n\nb");
    assert_eq!(one_line("a\r\nb\n\x1b[1mc\td\x07"), "a b c d\\u{7}");
}
