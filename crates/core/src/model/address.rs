//! Joins and splits `host:port` addresses, in which an IPv6 host has brackets.

use std::net::Ipv6Addr;

pub fn join(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Splits `host:port`, `[::1]:port` or a bare host.
pub fn split(text: &str) -> Option<(&str, Option<u16>)> {
    let (text, is_ipv6) = (text.trim(), |text: &str| text.parse::<Ipv6Addr>().is_ok());
    match text.rsplit_once(':') {
        // The last colon of `fe80::1` is part of the address, and does not introduce a port.
        Some((host, _)) if is_ipv6(text) && !is_ipv6(host) => Some((text, None)),
        Some((host, port)) if !port.ends_with(']') => Some((host, Some(port.parse().ok()?))),
        _ => Some((text, None)),
    }
    .map(|(host, port)| (unbracketed(host).unwrap_or(host), port))
    .filter(|(host, _)| !host.is_empty() && !host.contains(is_stray))
}

fn unbracketed(host: &str) -> Option<&str> {
    host.strip_prefix('[')?.strip_suffix(']')
}

/// Whether no host name can contain `letter`. This catches a host list, such as Slurm's `n[1-4]`, that a
/// script has passed in place of one host.
fn is_stray(letter: char) -> bool {
    letter.is_whitespace() || letter.is_control() || "[],".contains(letter)
}

#[test]
fn an_ipv6_address_is_not_taken_for_a_host_and_a_port() {
    let cases = [
        (" node:29400 ", Some(("node", Some(29400)))),
        ("node", Some(("node", None))),
        ("[::1]:80", Some(("::1", Some(80)))),
        ("[::1]", Some(("::1", None))),
        ("::1:29400", Some(("::1", Some(29400)))),
        ("::1", Some(("::1", None))),
        ("fd00::a", Some(("fd00::a", None))),
        ("node:http", None),
        (":80", None),
        ("[::1:80", None),
        ("n[1-4]:80", None),
        ("a,b:80", None),
    ];
    for (text, expected) in cases {
        assert_eq!(split(text), expected, "{text}");
    }
}

#[test]
fn fuzz_addresses_split_as_they_were_joined() {
    remuster_fuzz::text(10_000, &["node-1.example:29400", "[fe80::1]:80", "::1", "n"], |text| {
        if let Some((host, port)) = split(text) {
            let port = port.unwrap_or(1);
            assert_eq!(split(&join(host, port)), Some((host, Some(port))));
        }
    });
}
