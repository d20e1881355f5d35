//! The reader, on messages that are built here. `netfilter::tests` runs it on the real tools' rules.
//!
//! The attributes' numbers are written out from `nf_tables.h`, so that a wrong constant shows.

use super::{sets::Set, *};
use crate::host::{
    netlink::with_attributes,
    policy::netfilter::{
        packet::Field,
        rule::{CONTENTS, Effect, LIMITS, Rule, Step, Test, Verdict},
    },
};

const DESTINATION_PORT: Field = Field::Transport { offset: 2, len: 2 };
const REGISTER: u32 = 1;

fn attributes<const N: usize>(all: [(u16, Vec<u8>); N]) -> Vec<u8> {
    with_attributes(&[], &all.each_ref().map(|(kind, value)| (*kind, &value[..])))
}

fn list(items: &[Vec<u8>]) -> Vec<u8> {
    items.iter().flat_map(|item| attributes([(1, item.clone())])).collect()
}

fn number(value: u32) -> Vec<u8> {
    value.to_be_bytes().into()
}

fn text(value: &str) -> Vec<u8> {
    format!("{value}\0").into()
}

fn port(value: u16) -> Vec<u8> {
    attributes([(1, value.to_be_bytes().into())])
}

fn verdict(code: i32, chain: &str) -> Vec<u8> {
    attributes([(2, attributes([(1, number(code as u32)), (2, text(chain))]))])
}

fn expression<const N: usize>(name: &str, data: [(u16, Vec<u8>); N]) -> Vec<u8> {
    attributes([(1, text(name)), (2, attributes(data))])
}

fn load_transport(offset: u32) -> Vec<u8> {
    let base = number(libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32);
    expression("payload", [(1, number(REGISTER)), (2, base), (3, number(offset)), (4, number(2))])
}

fn compare(register: u32, operator: i32, value: u16) -> Vec<u8> {
    expression("cmp", [(1, number(register)), (2, number(operator as u32)), (3, port(value))])
}

fn immediate(code: i32, chain: &str) -> Vec<u8> {
    expression("immediate", [(1, number(0)), (2, verdict(code, chain))])
}

fn port_test(first: u16, last: u16, negated: bool) -> Step {
    let ranges = vec![(first.to_be_bytes().into(), last.to_be_bytes().into())];
    Step::Test(Test { field: DESTINATION_PORT, mask: Vec::new(), ranges, negated })
}

fn set(flags: i32, elements: &[Vec<u8>]) -> Set {
    let declaration = attributes([(3, number(flags as u32))]);
    let message = [vec![0; HEADER], attributes([(3, list(elements))])].concat();
    Set::parse(Attributes::after(0, &declaration), &[message], true)
}

/// Parses a rule of a table that has the chain `other`, with the index 7, and perhaps the set `s`.
fn parse(expressions: &[Vec<u8>], set: Option<Set>) -> io::Result<Vec<Rule>> {
    let name = |object: &str| Name { family: INET, table: "t".into(), object: object.into() };
    let chains = HashMap::from([(name("other"), 7)]);
    let mut sets = Sets::none();
    if let Some(set) = set {
        sets.insert(name("s"), set);
    }
    let mut table = Table { family: INET, name: "t", chains: &chains, sets: &mut sets };
    table.parse_rule(Attributes::after(0, &list(expressions)))
}

fn steps(expressions: &[Vec<u8>]) -> Rule {
    parse(expressions, None).unwrap().remove(0)
}

#[test]
fn each_comparison_of_a_port_becomes_a_range() {
    for (operator, expected) in [
        (libc::NFT_CMP_EQ, port_test(9, 9, false)),
        (libc::NFT_CMP_NEQ, port_test(9, 9, true)),
        (libc::NFT_CMP_LT, port_test(9, u16::MAX, true)),
        (libc::NFT_CMP_LTE, port_test(0, 9, false)),
        (libc::NFT_CMP_GT, port_test(0, 9, true)),
        (libc::NFT_CMP_GTE, port_test(9, u16::MAX, false)),
    ] {
        let rule =
            [load_transport(2), compare(REGISTER, operator, 9), immediate(libc::NF_DROP, "")];
        assert_eq!(steps(&rule), [expected, Step::Verdict(Verdict::Drop)], "{operator}");
    }
}

#[test]
fn a_test_of_what_is_not_followed_can_go_either_way() {
    let of_another_register = [load_transport(2), compare(REGISTER + 1, libc::NFT_CMP_EQ, 9)];
    assert_eq!(steps(&of_another_register), [Step::FlowTest]);
    let of_the_length = [load_transport(4), compare(REGISTER, libc::NFT_CMP_EQ, 9)];
    assert_eq!(steps(&of_the_length), [Step::PacketTest(CONTENTS), Step::FlowTest]);
}

#[test]
fn what_is_not_understood_has_an_unknown_effect() {
    for unknown in [
        expression("from_a_later_kernel", []),
        expression("payload", []),
        compare(REGISTER, 99, 9),
        immediate(libc::NFT_JUMP, "missing"),
        immediate(libc::NF_QUEUE, ""),
    ] {
        assert_eq!(steps(&[unknown]), [Step::Effect(Effect::Unknown)]);
    }
    assert!(parse(&[expression("lookup", [(1, text("missing"))])], None).is_err());
}

#[test]
fn jumps_and_nat_are_told_apart() {
    let nat = |kind: i32| expression("nat", [(1, number(kind as u32))]);
    for (expression, expected) in [
        (immediate(libc::NFT_JUMP, "other"), Step::Verdict(Verdict::Jump(7))),
        (immediate(libc::NFT_GOTO, "other"), Step::Verdict(Verdict::Goto(7))),
        (nat(libc::NFT_NAT_SNAT), Step::Effect(Effect::SourceNat)),
        (nat(libc::NFT_NAT_DNAT), Step::Effect(Effect::DestinationNat)),
    ] {
        assert_eq!(steps(&[expression]), [expected]);
    }
}

#[test]
fn only_an_anonymous_set_is_tested_by_its_elements() {
    let rule = [load_transport(2), expression("lookup", [(1, text("s")), (2, number(REGISTER))])];
    let end = attributes([(1, port(0x200)), (3, number(libc::NFT_SET_ELEM_INTERVAL_END as u32))]);
    let interval = [end, attributes([(1, port(0x100))])];
    let limited = [attributes([(1, port(9)), (7, expression("limit", []))])];
    for (set, expected) in [
        (
            set(libc::NFT_SET_INTERVAL | libc::NFT_SET_ANONYMOUS, &interval),
            vec![port_test(0x100, 0x1ff, false)],
        ),
        (set(libc::NFT_SET_INTERVAL, &interval), vec![Step::FlowTest]),
        (set(0, &limited), vec![Step::PacketTest(LIMITS), Step::FlowTest]),
    ] {
        assert_eq!(parse(&rule, Some(set)).unwrap(), [expected]);
    }
}

#[test]
fn a_verdict_map_makes_a_rule_for_each_element_unless_some_are_unread() {
    let lookup = expression("lookup", [(1, text("s")), (2, number(REGISTER)), (3, number(0))]);
    let rule = [load_transport(2), lookup];
    let elements = [attributes([(1, port(9)), (2, verdict(libc::NF_ACCEPT, ""))])];
    let map = || set(libc::NFT_SET_ANONYMOUS, &elements);
    let accepts = vec![port_test(9, 9, false), Step::Verdict(Verdict::Accept)];
    assert_eq!(parse(&rule, Some(map())).unwrap(), [vec![], accepts]);
    let partial = Set { is_complete: false, ..map() };
    assert_eq!(parse(&rule, Some(partial)).unwrap(), [[Step::Effect(Effect::Unknown)]]);
}

#[test]
fn a_hook_that_names_devices_by_a_prefix_is_taken_to_be_on_all() {
    let hook_on = |devices: Vec<u8>| {
        let hook = attributes([(1, number(0)), (4, devices)]);
        let chain = attributes([(4, hook), (5, number(libc::NF_DROP as u32))]);
        parse_hook(NETDEV, Attributes::after(0, &chain)).unwrap()
    };
    let named = hook_on(attributes([(1, text("eth0")), (1, text("lo"))]));
    assert!(named.policy_drops && named.devices == ["eth0", "lo"]);
    assert!(hook_on(attributes([(1, text("lo")), (2, text("eth"))])).devices.is_empty());
    assert_eq!(parse_hook(INET, Attributes::after(0, &[])), None, "it is no base chain");
}
