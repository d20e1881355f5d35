use std::io::{self, Read};

use super::*;

const V4: &str = "192.0.2.0/24";
const BOTH: &str = "192.0.2.0/24 2001:db8::/32";

fn prefixes(list: &str, action: Action) -> Result<String, RulesError> {
    let mut all: Vec<_> = read(list.as_bytes(), action)?.prefixes().collect();
    all.sort();
    let mark = |allows| if allows == (action == Action::Allow) { "" } else { "!" };
    let all: Vec<_> = all.iter().map(|&(net, allows)| format!("{}{net}", mark(allows))).collect();
    Ok(all.join(" "))
}

#[track_caller]
fn assert_read(cases: &[(&str, &str)]) {
    let outcomes = cases.iter().map(|&(list, expected)| (list, expected, denied(list)));
    let wrong: Vec<_> =
        outcomes.filter(|(_, expected, got)| got.as_deref() != Ok(expected)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[track_caller]
fn assert_refused(lists: &[&str], is_right: impl Fn(&RulesError) -> bool) {
    let outcomes = lists.iter().map(|list| (list, denied(list)));
    let wrong: Vec<_> = outcomes.filter(|(_, got)| !got.as_ref().is_err_and(&is_right)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn denied(list: &str) -> Result<String, RulesError> {
    prefixes(list, Action::Deny)
}

#[test]
fn published_lists_are_read_whole() {
    assert_read(&[
        ("192.0.2.2\t9\n192.0.2.0\t3\n192.0.2.4,2,", "192.0.2.0/32 192.0.2.2/32 192.0.2.4/32"),
        ("192.0.2.0/25  24  1000 # why", "192.0.2.0/25"),
        ("192.0.2.0-192.0.2.255\t7", V4),
        ("\"192.0.2.2\",\"9.0\"", "192.0.2.2/32"),
        ("192.0.2.1 - 192.0.2.4", "192.0.2.1/32 192.0.2.2/31 192.0.2.4/32"),
        ("192.0.2.0 - 192.0.2.255 scanners", V4),
        ("2001:db8::-2001:db8::ffff", "2001:db8::/112"),
        ("0.0.0.0-255.255.255.255", "0.0.0.0/0"),
    ]);
}

#[test]
fn comments_say_nothing_about_an_entry() {
    assert_read(&[
        ("; 198.51.100.0/24\n;198.51.100.1;24\n192.0.2.0/24 ; SBL1", V4),
        ("192.0.2.0/24 ; 192.0.2.7\n# allow 198.51.100.1, \"for now", V4),
        ("192.0.2.0/24;seen with 198.51.100.1", V4),
        ("192.0.2.7 ; 20\n192.0.2.7;20 attempts\n192.0.2.7;not seen since May", "192.0.2.7/32"),
        ("192.0.2.7 ; \"5 disks\n192.0.2.7#4#24\n\"192.0.2.7\" # why", "192.0.2.7/32"),
        ("192.0.2.7\t9 ; like 198.51.100.1, allow\n\t192.0.2.7\t", "192.0.2.7/32"),
    ]);
}

#[test]
fn tables_are_read_as_spreadsheets_save_them() {
    assert_read(&[
        ("cidr,note\n192.0.2.0/24,scanner\n,,\n;;\n\"\",\"\"\n2001:db8::/32,", BOTH),
        ("sep=;\nExported on 2026-01-02;\n\nIP Address;Note\n192.0.2.0/24;a, b", V4),
        ("Netz\tGrund\n192.0.2.0/24\tzu viele Anfragen", V4),
        ("name;network\nscanner;192.0.2.0/24\n;2001:db8::/32", BOTH),
        ("ipv4,ipv6\n192.0.2.0/24,\n,2001:db8::/32", BOTH),
        ("ip,note\n192.0.2.0/24,a\n\u{feff}note,ip\nb,2001:db8::/32", BOTH),
        ("ip,note\n192.0.2.0/24,\"ticket #5,\r\nlike \"\"that\"\"\"\n2001:db8::/32,b", BOTH),
        ("ip,reason\n192.0.2.0/24,attacked 198.51.100.1", V4),
        ("cidr,netmask,action,asn\n192.0.2.0/24,255.255.255.0,block,64496", V4),
        ("id,ip,hits\n24,192.0.2.0,24", "192.0.2.0/32"),
        ("24,192.0.2.0", "192.0.2.0/32"),
        ("192.0.2.4,NL,30,02.01.2026", "192.0.2.4/32"),
        ("192.0.2.0/24 Example Networks, Inc.\n'2001:db8::/32' | AS64496", BOTH),
        ("192.0.2.7 - a scanner that does not pass", "192.0.2.7/32"),
        ("ip,note\n", ""),
    ]);
}

#[test]
fn a_web_servers_directives_are_read_if_they_agree_with_the_list() {
    assert_read(&[
        ("deny 192.0.2.0/24;\n  deny\t2001:db8::/32; # why\nallow all;", BOTH),
        ("Deny from 192.0.2.0/24", V4),
        ("deny all;", "0.0.0.0/0 ::/0"),
    ]);
    let allowed = prefixes("allow 192.0.2.0/24;\ndeny all;", Action::Allow);
    assert_eq!(allowed.as_deref(), Ok("!0.0.0.0/0 192.0.2.0/24 !::/0"));
    let reversed = prefixes("deny 192.0.2.0/24;", Action::Allow);
    assert!(matches!(reversed, Err(RulesError::Ambiguous { line: 1, .. })));
}

#[test]
fn json_is_read_as_feeds_publish_it() {
    assert_read(&[
        ("{\"cidr\":\"192.0.2.0/24\",\"id\":\"X#1;\"}\n{\"type\":\"metadata\",\"size\":2}", V4),
        (r#"{"IP": "2001:db8::1", "seen": "2026-01-02 03:04:05"}"#, "2001:db8::1/128"),
        (r#"{"ip_prefix":"192.0.2.0/24","asn":64496} {"ipv6Prefix":"2001:db8::/32"}"#, BOTH),
        (r#"{"ipAddress":"192.0.2.4","score":30,"data":["ssh"]}"#, "192.0.2.4/32"),
        (r#"{"data":["ssh"],"ip":"192.0.2.4"}"#, "192.0.2.4/32"),
        ("[\n  \"192.0.2.0/24\",\r\n  {\"cidr\": \"2001:db8::/32\"}\n]\n", BOTH),
        (
            r#"{"syncToken":"1","prefixes":[{"ip_prefix":"192.0.2.0/24","region":"x"}],
                "ipv6_prefixes":[{"ipv6_prefix":"2001:db8::/32"}]}"#,
            BOTH,
        ),
        (r#"{"meta":{"at":1},"data":[{"ipAddress":"192.0.2.7"}]}"#, "192.0.2.7/32"),
        (r#"{"result":{"ipv4_cidrs":["192.0.2.0/24"]},"success":true,"errors":[]}"#, V4),
        (r#"{"type":"metadata","records":0}"#, ""),
        (r#"{"meta":{"at":1},"data":[]}"#, ""),
        ("[]", ""),
    ]);
}

#[test]
fn a_line_that_could_mean_more_is_refused_by_number() {
    let lines = [
        "192.0.2.0\t24",
        "192.0.2.7 24",
        "10.0.0.0,8",
        "192.0.2.128,25",
        "192.0.2.0 256",
        "2001:db8::\t32",
        "192.0.2.0 255.255.255.0",
        "192.0.2.0 0xffffff00",
        "192.0.2.0\t192.0.2.255\t24\t1234",
        "192.0.2.1, 192.0.2.2",
        "192.0.2.1,192.0.2.x",
        "192.0.2.0/24 except 192.0.2.7",
        "192.0.2.7 allow",
        "192.0.2.0;192.0.2.255",
        "192.0.2.0;24",
        "192.0.2.0;24,0;scanner",
        "192.0.2.0;;/24",
        "192.0.2.0; 24",
        "192.0.2.0 ; 24",
        "192.0.2.0 ; 192.0.2.255 ; scanner",
        "\"192.0.2.0\";\"255.255.255.0\"",
        "192.0.2.0;scanner;24",
        "192.0.2.0,24;scanner",
        "192.0.2.0|256",
        "192.0.2.0 / 8",
        "192.0.2.1 - 9",
        "192.0.2.0/24;198.51.100.0/24",
        "192.0.2.7;allow",
        "allow,192.0.2.7",
        "allow 192.0.2.7;",
        "deny 192.0.2.7; deny 192.0.2.8;",
        "0.0.0.0 ads.example.com",
        "192.0.2.7,\"left open\n192.0.2.8,\"b\"",
        "192.0.2.7,\"left open",
        r#"{"ip":"192.0.2.0","mask":24}"#,
        r#"{"ip":"192.0.2.0","prefix":24}"#,
        r#"{"ip":"192.0.2.0","count":256}"#,
        r#"{"ip":"192.0.2.0","last":"192.0.2.9"}"#,
        r#"{"cidr":"192.0.2.0/24","action":"allow"}"#,
        r#"{"cidr":"192.0.2.0/24","type":"whitelist"}"#,
        r#"{"cidr":"192.0.2.0/24","except":["192.0.2.7"]}"#,
        r#"{"addresses":["192.0.2.7"],"cidr":"192.0.2.0/24"}"#,
        r#"{"allow":[{"cidr":"192.0.2.0/24"}]}"#,
        r#"{"192.0.2.7":{"hits":3}}"#,
        r#"{"asn":64496}"#,
    ];
    let after_blank = lines.map(|line| format!("\n{line}"));
    let mut lists: Vec<_> = after_blank.iter().map(String::as_str).collect();
    lists.extend([
        "ip;mask\n192.0.2.7;8",
        "ip,cidr\n192.0.2.0,8",
        "ip,last\n192.0.2.0,192.0.2.255",
        "ip,action\n192.0.2.7,log",
        "Adresse;Länge\n192.0.2.0;24",
    ]);
    assert_refused(&lists, |error| matches!(error, RulesError::Ambiguous { line: 2, .. }));
}

#[test]
fn a_first_line_that_is_no_entry_does_not_pass_for_a_header() {
    let lines = [
        "192.0.2.9-192.0.2.1",
        "192.0.2.1-9",
        "192.0.2.1-::1",
        "192.0.2",
        "fe80:1",
        "evil.example.com",
        "AS64496",
        "localhost",
        "deny everyone;",
        "del scanners 192.0.2.7",
        "Ticket #5,192.0.2.7",
        "<html>",
        r#"{"cidr":7}"#,
        r#"["192.0.2.7","evil.example.com"]"#,
    ];
    let lists = lines.map(|line| format!("{line}\n198.51.100.1"));
    assert_refused(&lists.each_ref().map(String::as_str), |error| {
        matches!(error, RulesError::Syntax { line: Some(1), .. })
    });
    assert_refused(&["192.0.2.7\nscanner", "ip,note\n,scanner"], |error| {
        matches!(error, RulesError::Syntax { line: Some(2), .. })
    });
}

#[test]
fn a_feeds_error_is_no_empty_list() {
    let replies = [
        r#"{"error":"rate limited"}"#,
        r#"{"errors":[{"detail":"no key","status":401}]}"#,
        r#"{"message":"Forbidden"}"#,
        r#"{"success":false,"result":[]}"#,
        r#"{"ip":"192.0.2.7","error":"too many requests"}"#,
        r#"[{"code":429}]"#,
        "{}",
    ];
    assert_refused(&replies, |error| matches!(error, RulesError::NotAList { line: 1, .. }));
    let pages =
        ["Too Many Requests\n", "404: Not Found", "error code: 1020", "<!DOCTYPE html>\n<p>"];
    assert_refused(&pages, |error| matches!(error, RulesError::Syntax { line: Some(1), .. }));
    let deep = "[".repeat(10_000);
    let cut = ["{", "[", "[\"192.0.2.7\",\n\"192.0", "{\"ip\":\"192.0.2.7\"\n{}", &deep];
    assert_refused(&cut, |error| matches!(error, RulesError::Json { line: 1, .. }));
}

#[test]
fn reading_stops_at_the_limit_of_a_line_or_a_value() {
    const OFFERED_BYTES: u64 = 30 << 20;
    for (start, filler, most_bytes) in
        [("#", b'x', 128 << 10), ("::1,\"", b'\n', 128 << 10), ("[\"", b'x', 9 << 20)]
    {
        let mut rest = io::repeat(filler).take(OFFERED_BYTES);
        let outcome = read(start.as_bytes().chain(&mut rest), Action::Deny);
        assert_eq!(outcome.unwrap_err(), RulesError::TooLong { line: 1 });
        assert!(OFFERED_BYTES - rest.limit() < most_bytes, "{start}");
    }
}
