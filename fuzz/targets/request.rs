//! What an HTTP client controls: paths, ranges, codings, field sections and frames.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u16, &[u8])| {
    let (number, bytes) = input;
    qxdp_h3::fuzzing::request(number, bytes);
});
