//! Starting a browser that trusts our certificate, and speaks HTTP/3 from its first request.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use anyhow::Result;
use qxdp_h3::Identity;
use qxdp_lab::Host;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::site::Site;

/// The name under which browsers reach the relay.
const HOST: &str = "localhost";
/// A browser that has just started is busy, so it waits this long on a local page.
const SETTLING_SECONDS: u32 = 5;

const CHROMIUM_FLAGS: &str = "--headless --no-sandbox --disable-gpu --no-proxy-server \
    --disable-background-networking --enable-logging=stderr --remote-debugging-port=0 \
    --user-data-dir=.";
const FIREFOX_PREFERENCES: &str = r#"
user_pref("devtools.console.stdout.content", true);
user_pref("network.proxy.type", 0);
user_pref("network.manage-offline-status", false);
user_pref("network.dns.disableIPv6", true);
user_pref("network.http.http3.disable_when_third_party_roots_found", false);
user_pref("network.http.http3.force-use-alt-svc-mapping-for-testing", true);
"#;

#[derive(Clone, Copy, Debug)]
pub(super) enum Browser {
    Chromium,
    Firefox,
}

impl Browser {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Chromium => "chromium",
            Self::Firefox => "firefox",
        }
    }

    /// A command that visits the site through `relay`, with `profile` as its empty folder.
    pub(super) fn command(
        self,
        host: &Host,
        site: &Site,
        relay: SocketAddr,
        profile: &Path,
    ) -> Result<Command> {
        let port = relay.port();
        let start = profile.join("start.html");
        let refresh = format!("{SETTLING_SECONDS}; url=https://{HOST}:{port}/index.html");
        fs::write(&start, format!("<meta http-equiv=refresh content='{refresh}'>"))?;

        let folder = site.folder();
        let mut command;
        match self {
            Self::Chromium => {
                let identity = Identity::load(folder.join("cert.pem"), folder.join("key.pem"))?;
                let hash = identity.public_key_hash();
                command = host.command("chromium");
                command.args(CHROMIUM_FLAGS.split(' '));
                command.arg(format!("--host-resolver-rules=MAP {HOST} {}", relay.ip()));
                command.arg(format!("--origin-to-force-quic-on={HOST}:{port}"));
                command.arg(format!("--ignore-certificate-errors-spki-list={hash}"));
            }
            Self::Firefox => {
                let mapping = format!(
                    r#"user_pref("network.http.http3.alt-svc-mapping-for-testing", "{HOST};h3=:{port}");"#
                );
                fs::write(profile.join("user.js"), format!("{FIREFOX_PREFERENCES}{mapping}"))?;
                host.try_run(&format!(
                    "certutil -N -d 'sql:{0}' --empty-password
                     certutil -A -d 'sql:{0}' -n authority -t C,, -i '{1}/authority.pem'",
                    profile.display(),
                    folder.display(),
                ))?;
                command = host.command("firefox-esr");
                command.args(["--headless", "--no-remote", "--profile"]).arg(profile);
            }
        }
        command.arg(format!("file://{}", start.display()));
        command.current_dir(profile).env("HOME", profile).env("TMPDIR", profile);
        Ok(command)
    }
}

/// Gives the site a certificate from an authority, since Firefox trusts none that is self-signed.
pub(super) fn certify(site: &Site) -> Result<()> {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::new([HOST.into()])?.signed_by(&key, &authority)?;

    fs::write(site.folder().join("authority.pem"), authority.pem())?;
    fs::write(site.folder().join("cert.pem"), certificate.pem())?;
    fs::write(site.folder().join("key.pem"), key.serialize_pem())?;
    Ok(())
}
