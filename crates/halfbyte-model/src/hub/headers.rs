//! The values of the HTTP headers that the hub sends.

use std::time::Duration;

/// The address in `<ADDRESS>; rel="next"`.
pub(super) fn next_link(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    let is_next = |parameter: &str| parameter.replace(['"', ' '], "") == "rel=next";
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(url, _)| url)
}

/// The 100 of `bytes 100-199/200`.
pub(super) fn range_start(range: &str) -> Option<u64> {
    range.strip_prefix("bytes ")?.split_once('-')?.0.trim().parse().ok()
}

/// The wait that `RateLimit: "api";r=0;t=55` asks for, if no request remains.
pub(super) fn rate_limit_pause(limits: &str) -> Option<Duration> {
    let resets = limits.split(',').filter_map(|limit| {
        let number = |key| {
            let mut pairs = limit.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u64>().ok()
        };
        // The time is rounded down.
        (number("r")? == 0).then_some(number("t")?.saturating_add(1))
    });
    resets.max().map(Duration::from_secs)
}

/// Where `reference` leads from the page at `base`.
pub(super) fn join(base: &str, reference: &str) -> String {
    let (scheme, rest) = base.split_once("//").unwrap_or(("", base));
    let (page, _query) = rest.split_once('?').unwrap_or((rest, ""));
    let (host, _path) = page.split_once('/').unwrap_or((page, ""));
    let (folder, _name) = page.rsplit_once('/').unwrap_or((page, ""));
    let has_scheme = reference.split(['/', '?']).next().is_some_and(|first| first.ends_with(':'));
    match reference.as_bytes() {
        _ if has_scheme => reference.into(),
        [b'/', b'/', ..] => format!("{scheme}{reference}"),
        [b'/', ..] => format!("{scheme}//{host}{reference}"),
        [b'?', ..] => format!("{scheme}//{page}{reference}"),
        _ => format!("{scheme}//{folder}/{reference}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_joined_as_by_a_browser() {
        for (reference, expected) in [
            ("https://b.test/x", "https://b.test/x"),
            ("//b.test/x", "http://b.test/x"),
            ("/x?to=http://y", "http://a.test:1/x?to=http://y"),
            ("?page=2", "http://a.test:1/p/q?page=2"),
            ("x", "http://a.test:1/p/x"),
        ] {
            assert_eq!(join("http://a.test:1/p/q?r=/s", reference), expected);
        }
    }
}
