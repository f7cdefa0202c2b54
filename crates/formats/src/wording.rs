//! Pieces of messages: users' text made safe to show, and what they probably meant.

/// This is enough to recognise a value, and to show in full any name that is nearly valid.
const SHOWN_CHARS_MAX: usize = 80;
/// A hint lists at most this many choices, which is more than the keys of any of remuster's own mappings.
const CHOICES_MAX: usize = 20;
/// Bounds a sentence that was made elsewhere, and may quote anything.
const SENTENCE_CHARS_MAX: usize = 1000;

/// The start of a value, on one line and with no control characters.
pub fn shown(text: &str) -> String {
    clipped(text, SHOWN_CHARS_MAX)
}

pub fn one_line(sentence: &str) -> String {
    clipped(sentence, SENTENCE_CHARS_MAX)
}

fn clipped(text: &str, chars_max: usize) -> String {
    let mut shown = String::new();
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == chars_max => return shown + "...",
            // An odd space that was pasted from a web page would look like a plain one.
            _ if c.is_control() || (c.is_whitespace() && c != ' ') => {
                shown.extend(c.escape_default());
            }
            _ => shown.push(c),
        }
    }
    shown
}

pub fn quoted(text: &str) -> String {
    format!("`{}`", shown(text))
}

/// The known word of which `word` is probably a misspelling, if there is one.
pub fn closest<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    if word.len() > SHOWN_CHARS_MAX {
        return None;
    }
    let plain = |word: &str| word.to_ascii_lowercase().replace(['_', '-'], "");
    let word = plain(word);
    let slips_max = (word.len() / 3).clamp(1, 3);
    let known = known.into_iter().filter(|known| known.len() <= SHOWN_CHARS_MAX);
    known
        .map(|known| (strsim::osa_distance(&word, &plain(known)), known))
        .filter(|&(slips, _)| slips <= slips_max)
        .min_by_key(|&(slips, _)| slips)
        .map(|(_, known)| known)
}

/// A hint for a word that is not among the known ones.
pub fn suggest<'k>(word: &str, known: impl Iterator<Item = &'k str> + Clone) -> String {
    if let Some(meant) = closest(word, known.clone()) {
        return format!("did you mean {}?", quoted(meant));
    }
    match known.map(shown).take(CHOICES_MAX + 1).collect::<Vec<_>>() {
        known if (1..=CHOICES_MAX).contains(&known.len()) => {
            format!("choose from {}", known.join(", "))
        }
        _ => "check its spelling and its indentation, or remove it".into(),
    }
}
