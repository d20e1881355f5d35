//! Packages `qxdp` for Debian, and installs the package in a folder to try it.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::Executables,
    shell::{Run, as_root, succeeds, workspace},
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
    system::install(&[system::BUILD])?;
    let built = Executables::release(&["qxdp"])?;
    let package = package(built.program("qxdp")?, &workspace().join("target/dist"))?;
    println!("{}", package.display());
    Ok(())
}

/// Writes a package of the program `qxdp` to `folder`, and returns its path.
pub(crate) fn package(qxdp: &Path, folder: &Path) -> Result<PathBuf> {
    system::install(&[PACKAGES])?;
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("debian/qxdp");
    let program = add_program(&root, qxdp)?;
    add_documents_and_units(&root, qxdp)?;

    // dpkg-shlibdeps only runs in what looks like a source package.
    let source_control = "Source: qxdp\n\nPackage: qxdp\nArchitecture: any\n";
    fs::write(scratch.path().join("debian/control"), source_control)?;
    fs::create_dir_all(root.join("DEBIAN"))?;
    let mut shlibdeps = Command::new("dpkg-shlibdeps");
    let libraries = shlibdeps.current_dir(&scratch).arg("-O").arg(&program).read()?;
    let libraries = libraries.trim().strip_prefix("shlibs:Depends=");
    let libraries = libraries.context("dpkg-shlibdeps named no libraries")?;

    let architecture = Command::new("dpkg").arg("--print-architecture").read()?.trim().to_owned();
    let size_kib = fs::metadata(&program)?.len().div_ceil(1024);
    let control = format!(
        "Package: qxdp\nVersion: {VERSION}\nArchitecture: {architecture}\nDepends: {libraries}\n\
         Installed-Size: {size_kib}\nMaintainer: The quinn-xdp project\n\
         Section: httpd\nPriority: optional\n\
         Description: HTTP/3 file server and client on AF_XDP\n \
         The service is not started, since it needs an interface and a certificate.\n"
    );
    write(&root.join("DEBIAN/control"), control)?;
    write(&root.join("DEBIAN/postinst"), POSTINST)?;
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

/// Installs `package` under `root`, gives the installed program to `test`, and removes `root`.
///
/// dpkg checks the dependencies against a copy of the host's database, and changes nothing outside
/// `root`.
pub(crate) fn with_installed(
    package: &Path,
    root: &Path,
    test: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let outcome = install(package, root).and_then(|()| test(&root.join("usr/bin/qxdp")));
    as_root("rm", &[]).arg("-rf").arg(root).run()?;
    outcome
}

/// Adds a stripped copy of `qxdp`, and returns the copy's path.
fn add_program(root: &Path, qxdp: &Path) -> Result<PathBuf> {
    let program = root.join("usr/bin/qxdp");
    write(&program, fs::read(qxdp)?)?;
    Command::new("strip").arg(&program).run()?;
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;

    let bytes = fs::read(&program)?;
    let text = String::from_utf8_lossy(&bytes);
    for name in LIBXDP_PROGRAMS {
        ensure!(!text.contains(name), "qxdp holds libxdp's BPF program {name}");
    }
    Ok(program)
}

fn add_documents_and_units(root: &Path, qxdp: &Path) -> Result<()> {
    for (shell, path) in COMPLETIONS {
        write(&root.join(path), Command::new(qxdp).args(["completions", shell]).read()?)?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    Command::new(qxdp).arg("man-pages").arg(&pages).run()?;
    Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(&pages).run()?;

    let read = |path: &str| fs::read_to_string(workspace().join(path));
    for name in UNITS {
        let unit = read(&format!("deploy/{name}"))?.replace("/usr/local/bin/", "/usr/bin/");
        write(&root.join("lib/systemd/system").join(name), unit)?;
    }
    write(&root.join(SYSUSERS), read("deploy/qxdp.sysusers")?)?;
    let licences = format!("{}\n{}", read("LICENSE-MIT")?, read("LICENSE-APACHE")?);
    write(&root.join("usr/share/doc/qxdp/copyright"), licences)
}

/// Writes a file, and makes the folders above it.
fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.parent().context("a file has a folder")?)?;
    Ok(fs::write(path, contents)?)
}

/// Installs the package, and checks the files that it brings.
fn install(package: &Path, root: &Path) -> Result<()> {
    let database = root.join("var/lib/dpkg");
    fs::create_dir_all(database.join("info"))?;
    fs::create_dir_all(root.join("etc"))?;
    fs::copy("/var/lib/dpkg/status", database.join("status"))?;

    let mut dpkg = as_root("dpkg", &[]);
    // `root` has no shell, so the package's script runs outside it and finds it in DPKG_ROOT.
    dpkg.arg("--root").arg(root).args(["--log=/dev/null", "--force-script-chrootless"]);
    // The output is shown only on failure, since dpkg warns of each of the host's packages.
    let output = dpkg.arg("--install").arg(package).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let ensure_has = |path: &str, text: &str| {
        let contents = Command::new("zcat").arg("--force").arg(root.join(path)).read()?;
        ensure!(contents.contains(text), "{path} lacks {text:?}");
        Ok(())
    };
    ensure_has("usr/share/man/man1/qxdp-serve.1.gz", r"\-\-handover")?;
    for (_, path) in COMPLETIONS {
        ensure_has(path, "xdp-mode")?;
    }
    ensure_has("lib/systemd/system/qxdp.service", "ExecStart=/usr/bin/qxdp serve")?;
    ensure_has(SYSUSERS, "u qxdp ")?;
    if succeeds(Command::new("systemd-sysusers").arg("--version")) {
        ensure_has("etc/passwd", "qxdp:")?;
    }
    Ok(())
}
