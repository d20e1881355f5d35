//! The settings of the shipped systemd units.

const UNITS: [&str; 2] = [
    include_str!("../../../../deploy/qxdp.service"),
    include_str!("../../../../deploy/qxdp@.service"),
];

fn setting<'a>(unit: &'a str, name: &str) -> Option<&'a str> {
    unit.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
}

#[test]
fn a_start_that_keeps_failing_is_given_up_even_if_each_try_is_slow() {
    for unit in UNITS {
        // systemd ignores the interval in any later section.
        let (head, _) = unit.split_once("[Service]").unwrap();
        let number = |text, name| setting(text, name).expect(name).parse::<u32>().unwrap();
        let slowest_try = 30 + number(unit, "RestartSec");
        assert!(
            number(head, "StartLimitBurst") * slowest_try < number(head, "StartLimitIntervalSec")
        );
    }
}

#[test]
fn the_units_allow_openat2_and_keep_the_rest_of_a_dynamic_users_sandbox() {
    for unit in UNITS {
        for blocks_openat2 in ["DynamicUser", "RestrictSUIDSGID"] {
            assert_eq!(setting(unit, blocks_openat2), None);
        }
        assert_eq!(setting(unit, "User"), Some("qxdp"));
        assert_eq!(setting(unit, "ProtectSystem"), Some("strict"));
        assert_eq!(setting(unit, "StateDirectoryMode"), Some("0700"));
        for name in ["NoNewPrivileges", "PrivateTmp", "ProtectHome", "RemoveIPC"] {
            assert_eq!(setting(unit, name), Some("yes"), "{name}");
        }
    }
}
