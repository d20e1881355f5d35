//! The guests, and which tests each of them runs.
//!
//! Tests are chosen by parts of their names. A part that matches no test is an error, so a test
//! that is renamed cannot drop out unnoticed.

use anyhow::{Result, ensure};

use super::{GUEST_MODULE, debian};

pub(crate) const SOCKET_TESTS: &str = "udp/tests/socket/main.rs";
const UNIT_TESTS: &str = "udp/src/lib.rs";
const DRIVER_TESTS: &str = "quinn-xdp/tests/guest/main.rs";
const COMMAND_TESTS: &str = "cli/tests/guest/main.rs";
const TCP_TESTS: &str = "tcp/tests/guest/main.rs";

/// The older guests share the socket tests between them, since emulation is slow. The tests that
/// neither runs take minutes, or test nothing of the kernel's, or cannot be set up: Linux 6.1 in a
/// guest does not take in a test's ICMP redirect.
pub(super) static GUESTS: [Guest; 3] = [NEWEST, LINUX_6_12, LINUX_6_1];

const NEWEST: Guest = Guest {
    name: "newest",
    suite: debian::NEWEST,
    series: "",
    has_further_nics: true,
    selections: &[
        Selection {
            skip: &["stepping_down"],
            // Each of these has a twin in the sample, on the other driver or with other queues.
            beyond_sample: &[
                "never_read_cuts_nobody_off::igb_with_one",
                "never_read_cuts_nobody_off::virtio_with_four",
                "igb::a_kernel_socket",
                "igb::a_link_reset",
                "igb::busy_polling",
                "igb::closing",
                "igb::forced",
                "igb::full_rings",
                "igb_offers_no",
                "virtio::a_small_fill",
                "virtio::lone_packets",
            ],
            ..Selection::all(DRIVER_TESTS)
        },
        Selection {
            rings: Rings::Own,
            only: &["zero_copy::", "hosts::"],
            // What remains moves files on both drivers, fills the rings, and uses every queue.
            beyond_sample: &[
                "hosts::",
                "::a_kernel_socket",
                "::a_link_reset",
                "::a_small_fill",
                "::busy_polling",
                "::forced",
                "::lone_packets",
                "igb::closing",
                "igb::full_rings",
                "igb_is_never_given",
            ],
            ..Selection::all(DRIVER_TESTS)
        },
        Selection {
            beyond_sample: &["nobody_off::igb_with_four", "nobody_off::virtio_with_one"],
            ..Selection::all(COMMAND_TESTS)
        },
        Selection { beyond_sample: &["igb_moves_files_both"], ..Selection::all(TCP_TESTS) },
        Selection { only: &[GUEST_MODULE], ..Selection::all(UNIT_TESTS) },
        Selection { only: &[GUEST_MODULE], ..Selection::all(SOCKET_TESTS) },
    ],
};

const LINUX_6_12: Guest = Guest {
    name: "6.12",
    suite: debian::BACKPORTS,
    series: "6.12.",
    has_further_nics: false,
    selections: &[
        STEPPING_DOWN,
        Selection {
            only: &[
                "calls::a_burst",
                "calls::both_families",
                "devices::a_jumbo",
                "devices::auto_",
                "differential::",
                "jumbo::an_unread",
                "jumbo::the_calls",
                "leases::a_limit",
                "leases::with_the_policy",
                "netfilter::a_flow_that_was_translated",
                "netfilter::replies_to",
                "overload::",
                "peers::a_new_peer_with",
                "polling::",
            ],
            beyond_sample: &["calls::a_burst", "overload::the_counters", "peers::", "polling::a_"],
            ..Selection::all(SOCKET_TESTS)
        },
    ],
};

const LINUX_6_1: Guest = Guest {
    name: "6.1",
    suite: debian::STABLE,
    series: "6.1.",
    has_further_nics: false,
    selections: &[
        STEPPING_DOWN,
        Selection {
            only: &[
                "calls::both_families",
                "devices::",
                "differential::",
                "filter::",
                "leases::a_limit",
                "leases::a_prefix",
                "leases::in_a_guest::a_frame",
                "netfilter::",
                "packets::",
                "paths::",
            ],
            skip: &["a_million"],
            beyond_sample: &[
                "devices::a_link_that",
                "devices::an_interface",
                "devices::bad_options",
                "devices::every_queue",
                "netfilter::a_flow_outlives",
                "netfilter::a_flow_that_is",
                "netfilter::a_stateful",
                "netfilter::nat_",
                "netfilter::no_reply",
                "netfilter::rules_that",
                "netfilter::what_we",
                "packets::a_f",
                "paths::a_flushed",
                "paths::a_neighbour",
            ],
            ..Selection::all(SOCKET_TESTS)
        },
    ],
};

/// For the kernels on which neither driver has zero-copy.
const STEPPING_DOWN: Selection =
    Selection { only: &["stepping_down"], ..Selection::all(DRIVER_TESTS) };

pub(super) struct Guest {
    pub(super) name: &'static str,
    /// The Debian suite that has its kernel.
    pub(super) suite: &'static str,
    /// How the kernel's version starts.
    pub(super) series: &'static str,
    /// Whether it has the failover device and the slow wires.
    pub(super) has_further_nics: bool,
    pub(super) selections: &'static [Selection],
}

/// Some tests of one test program.
pub(super) struct Selection {
    /// The end of the path of the program's source.
    pub(super) source: &'static str,
    pub(super) rings: Rings,
    /// Unless this is empty, a test's name must contain one of these.
    only: &'static [&'static str],
    skip: &'static [&'static str],
    /// What the sample skips as well.
    beyond_sample: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rings {
    /// Those of a default build.
    XskRs,
    /// Those of a build without the feature `xsk-rs`.
    Own,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    All,
    /// The part that CI has time for.
    Sample,
}

impl Selection {
    const fn all(source: &'static str) -> Self {
        Self { source, rings: Rings::XskRs, only: &[], skip: &[], beyond_sample: &[] }
    }

    /// Chooses from the names of all the program's tests.
    pub(super) fn apply(&self, tests: Vec<String>, scope: Scope) -> Result<Vec<String>> {
        let all = filter(tests, self.only, self.skip)?;
        // The sample is worked out in either scope, so that a stale name shows in both.
        let sample = filter(all.clone(), &[], self.beyond_sample)?;
        Ok(if scope == Scope::Sample { sample } else { all })
    }
}

/// Filters names as a test program does, but fails if a word has no effect or no test remains.
pub(super) fn filter(mut tests: Vec<String>, only: &[&str], skip: &[&str]) -> Result<Vec<String>> {
    let has_any = |test: &str, words: &[&str]| words.iter().any(|word| test.contains(word));
    tests.retain(|test| only.is_empty() || has_any(test, only));
    let unmatched: Vec<_> = (only.iter().chain(skip))
        .filter(|word| !tests.iter().any(|test| test.contains(**word)))
        .collect();
    ensure!(unmatched.is_empty(), "no test matches {unmatched:?}: was one renamed?");

    tests.retain(|test| !has_any(test, skip));
    ensure!(!tests.is_empty(), "no test is left to run");
    Ok(tests)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> Vec<String> {
        ["igb::reset", "igb::send", "virtio::send"].map(String::from).into()
    }

    #[test]
    fn a_filter_or_a_skip_that_matches_no_test_is_an_error() {
        assert_eq!(filter(names(), &["igb::"], &["reset"]).unwrap(), ["igb::send"]);
        let error = |only, skip| filter(names(), only, skip).unwrap_err().to_string();
        assert!(error(&["igb::", "mlx5::"], &[]).contains("mlx5::"));
        assert!(error(&[], &["receive"]).contains("receive"));
        assert!(error(&["virtio::"], &["reset"]).contains("reset"));
        assert!(error(&["reset"], &["igb"]).contains("no test is left"));
    }

    #[test]
    fn the_sample_is_a_part_and_its_stale_names_fail_a_full_run_too() {
        let selection = Selection { beyond_sample: &["igb::"], ..Selection::all("") };
        assert_eq!(selection.apply(names(), Scope::All).unwrap(), names());
        assert_eq!(selection.apply(names(), Scope::Sample).unwrap(), ["virtio::send"]);
        let stale = Selection { beyond_sample: &["mlx5::"], ..selection };
        assert!(stale.apply(names(), Scope::All).is_err());
    }
}
