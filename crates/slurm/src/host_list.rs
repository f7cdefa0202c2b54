//! Expands Slurm's lists of hosts. `scontrol` could, but a container need not have it.

use crate::commands::Error;

/// This is more than any cluster has.
const HOSTS_MAX: usize = 1 << 20;

/// The names in a list such as `login,rack[1-2]-n[08-10,15]`.
pub(crate) fn expand(list: &str) -> Result<Vec<String>, Error> {
    let mut is_in_brackets = false;
    let items = list.split(|letter| {
        is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
        letter == ',' && !is_in_brackets
    });
    let names: Option<Vec<_>> = items.filter(|item| !item.is_empty()).map(expand_item).collect();
    let bad =
        || Error { text: format!("`{list}` is no list of Slurm's nodes"), is_transient: false };
    Ok(names.ok_or_else(bad)?.concat())
}

fn expand_item(item: &str) -> Option<Vec<String>> {
    let Some((prefix, rest)) = item.split_once('[') else { return Some(vec![item.to_owned()]) };
    let (ranges, rest) = rest.split_once(']')?;
    let (suffixes, mut names) = (expand_item(rest)?, Vec::new());
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for number in first.parse::<u64>().ok()?..=last.parse().ok()? {
            let width = first.len();
            names.extend(suffixes.iter().map(|suffix| format!("{prefix}{number:0width$}{suffix}")));
            (names.len() <= HOSTS_MAX).then_some(())?;
        }
    }
    Some(names).filter(|names| !names.is_empty())
}

#[test]
fn lists_are_expanded_as_scontrol_does() {
    let cases = [
        ("", Some("")),
        ("a,b1", Some("a b1")),
        ("n[8-10,15],x", Some("n8 n9 n10 n15 x")),
        ("gpu-[009-011]", Some("gpu-009 gpu-010 gpu-011")),
        ("r[1-2]n[1-2]-ib", Some("r1n1-ib r1n2-ib r2n1-ib r2n2-ib")),
        ("n[1-", None),
        ("n[a]", None),
        ("n[0-99999999999]", None),
    ];
    for (list, names) in cases {
        assert_eq!(expand(list).ok().map(|all| all.join(" ")).as_deref(), names, "{list}");
    }
}
