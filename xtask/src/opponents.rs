//! nginx, ngtcp2's example server and h2load, as Debian's testing suite has them.
//!
//! They need a newer C library than the host may have, so they are unpacked with all their
//! libraries into a folder of the cache. Debian has no h2load with HTTP/3 and no ngtcp2 server on
//! OpenSSL, so the suite's own compiler builds those two in that folder.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    apt::Apt,
    shell::{Run, as_root, cached},
    system::unpack,
};

const SUITE: &str = "forky";
const PACKAGES: &str = "curl g++ libc-ares-dev libev-dev libjemalloc-dev libnghttp2-dev \
    libnghttp3-dev libngtcp2-crypto-ossl-dev libngtcp2-dev libssl-dev nginx zlib1g-dev";
/// The packages whose versions a result names.
const NAMED_PACKAGES: [&str; 3] = ["nginx=", "libngtcp2-dev=", "libnghttp2-dev="];
/// What `configure` would find on Linux.
const FEATURES: &str = "ARPA_INET_H ASM_TYPES_H FCNTL_H LIBEV LIBNGTCP2_CRYPTO_OSSL \
    LINUX_NETLINK_H LINUX_RTNETLINK_H NETDB_H NETINET_IN_H NETINET_IP_H NETINET_UDP_H \
    STRUCT_TM_TM_GMTOFF SYS_SOCKET_H UNISTD_H";
const LIBRARIES: &str = "ngtcp2_crypto_ossl ngtcp2 nghttp3 ssl crypto ev jemalloc";

/// A program to build. Its paths start in the folder of its source package.
struct Program {
    name: &'static str,
    source_package: &'static str,
    compiler_flags: &'static str,
    linker_flags: &'static str,
    /// Folders, each with the files to compile in it.
    sources: &'static [(&'static str, &'static str)],
}

const H2LOAD: Program = Program {
    name: "h2load",
    source_package: "nghttp2",
    compiler_flags: "-DENABLE_HTTP3=1 -Ilib -Ithird-party/urlparse -Ithird-party/llhttp/include",
    linker_flags: "-lnghttp2",
    sources: &[
        (
            "src",
            "h2load.cc h2load_http1_session.cc h2load_http2_session.cc h2load_http3_session.cc \
             h2load_quic.cc http2.cc network.cc timegm.c tls.cc util.cc",
        ),
        ("third-party/llhttp/src", "api.c http.c llhttp.c"),
        ("third-party/urlparse", "urlparse.c"),
    ],
};
const NGTCP2_SERVER: Program = Program {
    name: "osslserver",
    source_package: "ngtcp2",
    compiler_flags: "-DWITH_EXAMPLE_OSSL -DWITH_EXAMPLE_HTTP3_PROTO_CODEC -Ithird-party/urlparse",
    linker_flags: "",
    sources: &[
        (
            "examples",
            "debug.cc http.cc http3_server_proto_codec.cc server.cc server_base.cc shared.cc \
             siphash.cc tls_server_context_ossl.cc tls_server_session_ossl.cc \
             tls_session_base_ossl.cc util.cc util_openssl.cc",
        ),
        ("third-party/urlparse", "urlparse.c"),
    ],
};

/// The folder that holds them all. The first call takes a few minutes.
pub(crate) fn prepare() -> Result<PathBuf> {
    cached("opponents", |root| {
        eprintln!("fetching nginx, and building h2load and ngtcp2's server, in {}", root.display());
        let state = tempfile::tempdir()?;
        let apt = Apt::new(state.path(), &[("deb", SUITE), ("deb-src", SUITE)])?;
        unpack_system(&apt, root)?;
        for program in [H2LOAD, NGTCP2_SERVER] {
            unpack_source(&apt, root, program.source_package)?;
        }
        enlarge_receive_buffer(&root.join("src/nghttp2/src/h2load.cc"))?;
        H2LOAD.build(root)?;
        NGTCP2_SERVER.build(root)
    })
    .with_context(|| format!("cannot prepare the other servers from Debian's suite {SUITE}"))
}

fn unpack_system(apt: &Apt, root: &Path) -> Result<()> {
    // apt must take nothing for installed, so that its plan has every library.
    let mut arguments = vec!["-o", "Dir::State::status=/dev/null"];
    arguments.extend(PACKAGES.split(' '));
    let packages = apt.plan(&arguments)?;
    unpack(apt.command("apt-get").args(["-qq", "download"]).args(&packages), root)?;
    for folder in ["bin", "lib", "lib64", "sbin"] {
        if !root.join(folder).exists() {
            symlink(Path::new("usr").join(folder), root.join(folder))?;
        }
    }
    fs::create_dir_all(root.join("tmp"))?;

    let is_named = |package: &String| NAMED_PACKAGES.iter().any(|name| package.starts_with(name));
    let versions: Vec<String> = packages.into_iter().filter(is_named).collect();
    Ok(fs::write(root.join("versions"), versions.join(" "))?)
}

/// Unpacks a package's upstream source into `src/NAME`.
fn unpack_source(apt: &Apt, root: &Path, name: &str) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    let mut download = apt.command("apt-get");
    download.args(["source", "--download-only", "--tar-only", name]).current_dir(&downloads);
    // A mirror may lack the signature or Debian's patches, and neither is needed.
    let output = download.output()?;
    let files = fs::read_dir(&downloads)?.filter_map(|entry| Some(entry.ok()?.path()));
    let mut archives =
        files.filter(|file| file.with_extension("").to_string_lossy().ends_with(".orig.tar"));
    let archive = archives.next().with_context(|| {
        format!("cannot fetch the source of {name}: {}", String::from_utf8_lossy(&output.stderr))
    })?;

    let folder = root.join("src").join(name);
    fs::create_dir_all(&folder)?;
    Command::new("tar").args(["--strip-components=1", "-xf"]).arg(archive).current_dir(folder).run()
}

/// h2load has no flag for its receive buffer, and the default one drops a fast server's packets.
fn enlarge_receive_buffer(source: &Path) -> Result<()> {
    const NEW_SOCKET: &str = "#  ifdef UDP_GRO\n    int val = 1;\n";
    const ADDITION: &str = "    const int buffer_bytes = 8 << 20;\n    \
        setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &buffer_bytes, sizeof(buffer_bytes));\n";

    let text = fs::read_to_string(source)?;
    ensure!(text.contains(NEW_SOCKET), "h2load makes its socket in another way: change NEW_SOCKET");
    Ok(fs::write(source, text.replacen(NEW_SOCKET, &format!("{ADDITION}{NEW_SOCKET}"), 1))?)
}

impl Program {
    /// Compiles on all cores, and leaves the program in `usr/bin`.
    fn build(&self, root: &Path) -> Result<()> {
        let mut sources = Vec::new();
        for (folder, files) in self.sources {
            sources.extend(files.split(' ').map(|file| format!("{folder}/{file}")));
        }
        let waiting = Mutex::new(sources.iter());
        let compile_all = || {
            loop {
                let Some(source) = waiting.lock().expect("never poisoned").next() else {
                    return Ok(());
                };
                self.compile(root, source)?;
            }
        };
        let cores = thread::available_parallelism()?.get();
        thread::scope(|scope| {
            let compilers: Vec<_> = (0..cores).map(|_| scope.spawn(compile_all)).collect();
            compilers.into_iter().try_for_each(|compiler| {
                compiler.join().unwrap_or_else(|_| Err(anyhow!("a compiler's thread panicked")))
            })
        })?;

        self.tool(root, "g++")
            .args(sources.iter().map(|source| format!("{source}.o")))
            .args(self.linker_flags.split_whitespace())
            .args(LIBRARIES.split(' ').map(|library| format!("-l{library}")))
            .args(["-o", &format!("/usr/bin/{}", self.name)])
            .run_aside()
    }

    fn compile(&self, root: &Path, source: &str) -> Result<()> {
        let (compiler, standard) =
            if source.ends_with(".c") { ("gcc", "-std=gnu17") } else { ("g++", "-std=c++23") };
        self.tool(root, compiler)
            .args([standard, "-O2", "-DNDEBUG", "-D_GNU_SOURCE", "-w"])
            .args(FEATURES.split(' ').map(|feature| format!("-DHAVE_{feature}=1")))
            .args(self.compiler_flags.split(' '))
            .args(["-c", source, "-o", &format!("{source}.o")])
            .run_aside()
    }

    /// One of the suite's compilers, run as this user in the source's folder, with `root` as `/`.
    fn tool(&self, root: &Path, name: &str) -> Command {
        let user = rustix::process::geteuid().as_raw();
        let group = rustix::process::getegid().as_raw();
        let mut command = as_root("unshare", &[]);
        command.arg("--root").arg(root).arg(format!("--wd=/src/{}", self.source_package));
        command.args([format!("--setuid={user}"), format!("--setgid={group}")]);
        command.arg(format!("/usr/bin/x86_64-linux-gnu-{name}"));
        command
    }
}
