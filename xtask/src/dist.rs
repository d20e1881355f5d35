//! Packages `qxdp` for Debian, and installs the package in a folder to try it.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    shell::{Run, as_root, build_release, workspace},
    system,
};

pub(crate) const PACKAGES: &[system::Package] =
    &[("binutils", "strip"), ("dpkg-dev", "dpkg-shlibdeps")];
const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/qxdp"),
    ("fish", "usr/share/fish/vendor_completions.d/qxdp.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_qxdp"),
];
const UNITS: [&str; 2] = ["qxdp.service", "qxdp@.service"];
const SYSUSERS: &str = "usr/lib/sysusers.d/qxdp.conf";
/// Makes the units' user. A host without systemd has no use for the units or the user.
const POSTINST: &str = r#"#!/bin/sh
set -e
if [ "$1" = configure ] && command -v systemd-sysusers > /dev/null; then
    systemd-sysusers ${DPKG_ROOT:+--root="$DPKG_ROOT"} qxdp.conf
fi
"#;
/// Each of libxdp's own BPF programs, which are GPL-2.0, holds the name of its source.
const LIBXDP_PROGRAMS: [&str; 3] =
    ["xdp-dispatcher.c", "xsk_def_xdp_prog.c", "xsk_def_xdp_prog_5.3.c"];

pub(crate) fn run() -> Result<()> {
    system::install(system::BUILD)?;
    let [qxdp] = build_release(["qxdp"])?;
    println!("{}", package(&qxdp, &workspace().join("target/dist"))?.display());
    Ok(())
}

/// Writes a package of the program `qxdp` to `folder`, and returns its path.
pub(crate) fn package(qxdp: &Path, folder: &Path) -> Result<PathBuf> {
    system::install(PACKAGES)?;
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("debian/qxdp");
    let write = |path: &str, contents: &[u8]| {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&root)).and_then(|()| fs::write(&path, contents))
    };
    let program = root.join("usr/bin/qxdp");
    write("usr/bin/qxdp", &fs::read(qxdp)?)?;
    Command::new("strip").arg(&program).run()?;
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
    let bytes = fs::read(&program)?;
    for name in LIBXDP_PROGRAMS.map(str::as_bytes) {
        ensure!(
            !bytes.windows(name.len()).any(|it| it == name),
            "qxdp holds a BPF program of libxdp's"
        );
    }

    for (shell, path) in COMPLETIONS {
        write(path, Command::new(qxdp).args(["completions", shell]).read()?.as_bytes())?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    Command::new(qxdp).arg("man-pages").arg(&pages).run()?;
    Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(&pages).run()?;
    for name in UNITS {
        let unit = fs::read_to_string(workspace().join("deploy").join(name))?;
        write(
            &format!("lib/systemd/system/{name}"),
            unit.replace("/usr/local/bin/", "/usr/bin/").as_bytes(),
        )?;
    }
    write(SYSUSERS, &fs::read(workspace().join("deploy/qxdp.sysusers"))?)?;
    let licences = ["LICENSE-MIT", "LICENSE-APACHE"].map(|name| fs::read(workspace().join(name)));
    write(
        "usr/share/doc/qxdp/copyright",
        &licences.into_iter().collect::<Result<Vec<_>, _>>()?.join(&b'\n'),
    )?;

    // dpkg-shlibdeps only runs in what looks like a source package.
    fs::create_dir_all(root.join("DEBIAN"))?;
    fs::write(
        scratch.path().join("debian/control"),
        "Source: qxdp\n\nPackage: qxdp\nArchitecture: any\n",
    )?;
    let depends =
        Command::new("dpkg-shlibdeps").current_dir(&scratch).arg("-O").arg(&program).read()?;
    let depends = depends
        .trim()
        .strip_prefix("shlibs:Depends=")
        .context("dpkg-shlibdeps named no libraries")?;
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?.trim().to_owned();
    let control = format!(
        "Package: qxdp\nVersion: {VERSION}\nArchitecture: {architecture}\nDepends: {depends}\n\
         Installed-Size: {}\nMaintainer: The quinn-xdp project\nSection: httpd\nPriority: optional\n\
         Description: HTTP/3 file server and client on AF_XDP\n \
         The service is not started, since it needs an interface and a certificate.\n",
        bytes.len().div_ceil(1024)
    );
    write("DEBIAN/control", control.as_bytes())?;
    write("DEBIAN/postinst", POSTINST.as_bytes())?;
    fs::set_permissions(root.join("DEBIAN/postinst"), fs::Permissions::from_mode(0o755))?;

    Command::new("chmod").args(["--recursive", "u=rwX,go=rX"]).arg(&root).run()?;
    fs::create_dir_all(folder)?;
    let package = folder.join(format!("qxdp_{VERSION}_{architecture}.deb"));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .args([&root, &package])
        .run_aside()?;
    Ok(package)
}

/// Has dpkg install `package` under `root`, gives the installed program to `try_it`, and removes `root`.
///
/// dpkg checks the dependencies against a copy of the host's database, and changes nothing outside `root`.
pub(crate) fn with_installed(
    package: &Path,
    root: &Path,
    try_it: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let database = root.join("var/lib/dpkg");
    fs::create_dir_all(database.join("info"))?;
    fs::create_dir_all(root.join("etc"))?;
    fs::copy("/var/lib/dpkg/status", database.join("status"))?;
    let dpkg = || {
        let mut dpkg = as_root("dpkg", []);
        // `root` has no shell, so the package's script runs outside it and finds it in DPKG_ROOT.
        dpkg.arg("--root").arg(root).args(["--log=/dev/null", "--force-script-chrootless"]);
        dpkg
    };
    let outcome = (|| {
        // It warns of each of the host's packages that the copy has no list of files for.
        let output = dpkg().arg("--install").arg(package).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let has = |path: &str, text: &str| {
            let contents = Command::new("zcat").arg("--force").arg(root.join(path)).read()?;
            ensure!(contents.contains(text), "{path} lacks {text:?}");
            Ok(())
        };
        has("usr/share/man/man1/qxdp-serve.1.gz", r"\-\-handover")?;
        COMPLETIONS.iter().try_for_each(|(_, path)| has(path, "xdp-mode"))?;
        has("lib/systemd/system/qxdp.service", "ExecStart=/usr/bin/qxdp serve")?;
        has(SYSUSERS, "u qxdp ")?;
        if Command::new("systemd-sysusers").arg("--version").output().is_ok() {
            has("etc/passwd", "qxdp:")?;
        }
        try_it(&root.join("usr/bin/qxdp"))
    })();
    as_root("rm", []).arg("-rf").arg(root).run()?;
    outcome
}
