//! Keeps text within bounds.

/// Its first `chars_max` characters, and an ellipsis if it has more.
pub fn clipped(text: &str, chars_max: usize) -> String {
    match text.char_indices().nth(chars_max) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The whole characters within its last `bytes_max` bytes.
pub fn end(text: &str, bytes_max: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes_max))..]
}

#[test]
fn no_character_is_cut() {
    assert_eq!([2, 3].map(|chars| clipped("aéb", chars)), ["aé…", "aéb"]);
    assert_eq!([2, 3, 9].map(|bytes| end("aéb", bytes)), ["b", "éb", "aéb"]);
}
