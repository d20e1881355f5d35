//! The files that an operator gives: deny lists, certificates and keys.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    qxdp_h3::fuzzing::certificates(bytes);

    let mut rules = qxdp_udp::Rules::new();
    match rules.deny_list(bytes) {
        Ok(rules) => {
            let count = rules.prefix_count();
            assert_eq!(rules.deny_list(bytes).map(|again| again.prefix_count()), Ok(count));
        }
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            assert_eq!(rules.prefix_count(), 0);
        }
    }
});
