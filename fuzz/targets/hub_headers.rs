//! An address, and on the next line a header's value.
#![no_main]

#[path = "../../crates/halfbyte-model/src/hub/headers.rs"]
mod headers;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Some((base, value)) = input.split_once('\n') else { return };
    headers::range_start(value);
    headers::rate_limit_pause(value);
    let reference = headers::next_link(value).unwrap_or(value);
    assert!(headers::join(base, reference).ends_with(reference));
});
