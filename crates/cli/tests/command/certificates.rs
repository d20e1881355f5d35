//! Certificates and keys in the forms that people have.

use std::fs;

use crate::site::{Site, assert_fails};

const REQUEST: &str = "openssl req -x509 -subj /CN=lab -addext subjectAltName=IP:127.0.0.1";

fn assert_serves(site: &Site, flags: &str, authority: &str) {
    let (_server, origin) = site.serve_locally(&format!("--synthetic {flags}"));
    assert_eq!(
        site.run(None, &format!("qxdp get --cacert {authority} {origin}/synthetic/3"))
            .success()
            .stdout,
        "\0\x01\x02"
    );
}

#[test]
fn each_key_format_loads() {
    let site = Site::new();
    for make in [
        "genrsa -traditional",
        "genpkey -algorithm RSA",
        "ecparam -genkey -name prime256v1",
        "ecparam -genkey -name secp384r1",
        "genpkey -algorithm ed25519",
    ] {
        site.shell(&format!("openssl {make} > k; {REQUEST} -key k -out c; openssl pkey -in k -outform DER > k.der; openssl x509 -in c -outform DER > c.der"));
        assert_serves(&site, "--cert c --key k", "c");
        assert_serves(&site, "--cert c.der --key k.der", "c.der");
    }
}

#[test]
fn chains_load_in_any_order_and_from_one_file() {
    let site = Site::new();
    site.shell(
        "new='openssl req -x509 -newkey ed25519 -nodes'
         $new -subj /CN=root -keyout root.key -out root
         $new -subj /CN=middle -keyout middle.key -out middle -CA root -CAkey root.key
         $new -subj /CN=leaf -keyout leaf.key -out leaf -CA middle -CAkey middle.key \
              -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
         cat leaf middle > chain; cat middle leaf.key leaf > combined
         openssl pkcs12 -export -in chain -inkey leaf.key -passout pass: | openssl pkcs12 -nodes -passin pass: > exported",
    );
    for flags in
        ["--cert chain --key leaf.key", "--cert combined", "--cert exported --key exported"]
    {
        assert_serves(&site, flags, "root");
    }
}

#[test]
fn what_editors_leave_around_pem_is_ignored() {
    let site = Site::new();
    let [cert, key] = [site.shell("openssl x509 -in cert.pem -text"), site.shell("cat key.pem")];
    let both = format!("{key}{cert}");
    let utf16 = format!("\u{feff}{both}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let edits = [
        format!("\u{feff}{}", both.replace('\n', "\r\n")),
        both.replace('\n', "  \n\t"),
        both.replace('\n', " "),
        format!("{}{}", key.trim(), site.shell("cat cert.pem").trim()),
    ];
    for contents in edits.map(String::into_bytes).into_iter().chain([utf16]) {
        fs::write(site.path("edited"), contents).unwrap();
        assert_serves(&site, "--cert edited", "edited");
    }
}

#[test]
fn an_unusable_file_is_refused_with_its_name_and_the_fix() {
    let site = Site::new();
    site.shell(
        "openssl pkey -in key.pem -aes128 -passout pass:secret -out locked
         openssl ec -in key.pem -aes128 -passout pass:secret -out legacy
         openssl genpkey -algorithm ed25519 -out other; openssl genrsa -out weak 1024
         openssl req -new -key key.pem -subj /CN=x -out request; head -n 3 cert.pem > cut; touch empty",
    );
    for (flags, text) in [
        (
            "--cert cert.pem --key locked",
            "\"locked\" holds an encrypted key: decrypt it with `openssl pkey",
        ),
        ("--cert cert.pem --key legacy", "\"legacy\" holds an encrypted key"),
        ("--cert cert.pem --key other", "\"other\" does not match the certificate in \"cert.pem\""),
        (
            "--cert cert.pem --key weak",
            "\"weak\" holds a damaged or unsupported key: use RSA of 2048",
        ),
        (
            "--cert key.pem --key cert.pem",
            "\"key.pem\" holds no certificate, but \"cert.pem\" does: swap",
        ),
        ("--cert cert.pem", "\"cert.pem\" holds no private key"),
        ("--cert request --key key.pem", "but a \"CERTIFICATE REQUEST\" section"),
        ("--cert cut --key key.pem", "\"cut\" has a damaged or incomplete"),
        ("--cert empty --key key.pem", "\"empty\" holds no certificate"),
        ("--cert missing --key key.pem", "\"missing\" cannot be read"),
        ("--cert /dev/zero", "is over 4 MiB"),
    ] {
        assert_fails(
            &site.run(None, &format!("qxdp serve www --listen 127.0.0.1:0 {flags}")),
            1,
            text,
        );
    }
}

#[test]
fn another_form_is_named_with_a_command_that_converts_it() {
    let site = Site::new();
    site.shell("cat cert.pem key.pem > both");
    for (make, form, flags, converted) in [
        (
            r"sed 's/$/\\n/' both | tr -d '\n'",
            "line breaks written out",
            "--cert FILE",
            "plain.pem",
        ),
        (
            r"sed 's/$/\\r\\n/' key.pem | tr -d '\n'",
            "line breaks written out",
            "--cert cert.pem --key FILE",
            "plain.pem",
        ),
        ("base64 both", "PEM encoded again in base64", "--cert FILE", "plain.pem"),
        (
            "base64 -w0 key.pem",
            "PEM encoded again in base64",
            "--cert cert.pem --key FILE",
            "plain.pem",
        ),
        (
            "grep -v -e ----- cert.pem",
            "without the BEGIN and END lines",
            "--cert FILE --key key.pem",
            "plain.der",
        ),
        ("openssl pkcs12 -export -in both -passout pass:", "PKCS#12", "--cert FILE", "plain.pem"),
        (
            "openssl pkcs12 -export -in both -passout pass:",
            "PKCS#12",
            "--cert cert.pem --key FILE",
            "plain.pem",
        ),
        (
            "openssl crl2pkcs7 -nocrl -certfile cert.pem",
            "PKCS#7",
            "--cert FILE --key key.pem",
            "plain.pem",
        ),
        (
            "openssl crl2pkcs7 -nocrl -certfile cert.pem -outform DER",
            "PKCS#7",
            "--cert FILE --key key.pem",
            "plain.pem",
        ),
    ] {
        site.shell(&format!("rm -f plain.*; {make} > brought"));
        let refused = site.run(
            None,
            &format!("qxdp serve www --listen 127.0.0.1:0 {}", flags.replace("FILE", "brought")),
        );
        assert_fails(&refused, 1, form);
        site.shell(
            &refused.stderr.split('`').nth(1).unwrap().replace("-nodes", "-nodes -passin pass:"),
        );
        assert_serves(&site, &flags.replace("FILE", converted), "cert.pem");
    }
}

#[test]
fn a_self_made_certificate_is_refused_until_trusted_as_the_server_says() {
    let site = Site::new();
    fs::write(site.path("www/index.html"), "hello").unwrap();
    let (mut server, origin) = site.serve_locally("");
    for flags in ["", "--cacert cert.pem"] {
        assert_fails(
            &site.run(None, &format!("qxdp get {origin} {flags}")),
            60,
            "trust it with --cacert",
        );
    }
    let advice = server.wait_for("qxdp get --cacert");
    assert_eq!(site.run(None, &advice).success().stdout, "hello");
    let roots = advice.split_whitespace().nth(3).unwrap();
    site.run(None, &format!("env SSL_CERT_FILE={roots} qxdp get {origin}")).success();
}

#[test]
fn a_plain_openssl_certificate_is_trusted_for_its_own_name_only() {
    let site = Site::new();
    site.shell("openssl req -x509 -newkey rsa:2048 -nodes -keyout k -out c -subj /CN=localhost");
    let (_server, origin) = site.serve_locally("--synthetic --cert c --key k");
    site.run(
        None,
        &format!("qxdp get --cacert c {}/synthetic/1", origin.replace("127.0.0.1", "localhost")),
    )
    .success();
    assert_fails(
        &site.run(None, &format!("qxdp get --cacert c {origin}/synthetic/1")),
        60,
        "not valid for name",
    );
    assert_fails(
        &site.run(None, &format!("qxdp get --cacert k {origin}/synthetic/1")),
        60,
        "\"k\" holds no usable certificate",
    );
}

#[test]
fn a_chain_that_no_client_would_take_is_refused() {
    let site = Site::new();
    let chain = site.read("cert.pem").repeat(400);
    fs::write(site.path("bundle"), chain).unwrap();
    let line = "qxdp serve www --listen 127.0.0.1:0 --cert bundle --key key.pem";
    assert_fails(&site.run(None, line), 1, "\"bundle\" holds over 100 KiB of certificates");
}

#[test]
fn each_client_gets_a_certificate_that_it_can_use_with_a_name_or_without() {
    let site = Site::new();
    site.shell(
        "new() { openssl req -x509 -newkey $3 -nodes -keyout $1.key -out $1.pem -subj /CN=$1 -addext subjectAltName=DNS:$2
                 cat $1.key >> $1.pem; }
         new p384 A.example.com 'ec -pkeyopt ec_paramgen_curve:P-384'; new other other.test ed25519
         new rsa a.example.com rsa:2048; new wild '*.example.com' ed25519",
    );
    let (_server, origin) =
        site.serve_locally("--tcp --cert p384.pem --cert other.pem --cert rsa.pem --cert wild.pem");
    let address = &origin["https://".len()..];
    for (flags, expected) in [
        ("-servername a.example.com", "p384"),
        ("-servername a.example.com -sigalgs rsa_pss_rsae_sha256", "rsa"),
        ("-servername a.example.com -sigalgs ed25519", "wild"),
        ("-servername a.example.com -tls1_2 -groups X25519:P-256", "rsa"),
        ("-servername B.example.com", "wild"),
        ("-servername b.b.example.com", "p384"),
        ("-servername unknown.test -sigalgs ed25519:rsa_pss_rsae_sha256", "rsa"),
        ("-noservername -sigalgs rsa_pss_rsae_sha256", "rsa"),
    ] {
        let seen = site.shell(&format!("openssl s_client -connect {address} {flags} 2>&1 || true"));
        let subject = seen.lines().find(|line| line.starts_with("subject="));
        assert!(subject.is_some_and(|subject| subject.ends_with(expected)), "{flags}: {seen}");
    }
}
