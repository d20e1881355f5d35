//! Files that change in ways that their times do not explain: through a mapping, or by growing.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{FileExt, symlink},
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use qxdp_h3::{Response, Site};
use qxdp_lab::random_bytes;
use tokio::time::sleep;

use crate::rig::{Rig, read, start};

/// Far more than the client's window and the server's hold together, so a download that is not
/// read stops well before its end.
const LEN: usize = 24 << 20;
/// Long enough for a file that was written to be served at once, and cached.
const SETTLED: Duration = Duration::from_millis(200);

/// A shared mapping whose pages are all dirty, so that writing to them moves none of the times.
struct Mapping(&'static mut [u8]);

impl Mapping {
    #[allow(unsafe_code)]
    fn new(path: &Path, len: usize) -> Self {
        use rustix::mm::{MapFlags, ProtFlags, mmap};

        let file = File::create_new(path).unwrap();
        file.set_len(len as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The mapping is new and is never removed, and nothing else writes to its file.
        let bytes = unsafe {
            let start = mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0).unwrap();
            std::slice::from_raw_parts_mut(start.cast(), len)
        };
        bytes.fill(1);
        Self(bytes)
    }
}

async fn begin(rig: &Rig, path: &str) -> (Response, Vec<u8>) {
    let mut response = start(&mut rig.connect().await.unwrap(), path).await;
    let first = response.chunk().await.unwrap().unwrap().to_vec();
    (response, first)
}

#[tokio::test]
async fn a_file_that_is_rewritten_through_a_mapping_is_reset_and_cannot_be_resumed() {
    for base in [std::env::temp_dir(), "/dev/shm".into()] {
        let folder = tempfile::tempdir_in(base).unwrap();
        let rig = Rig::with_site(|_, _| Site::open(&folder).unwrap(), |_| {});
        let mapping = Mapping::new(&folder.path().join("file.iso"), LEN);
        assert!(rig.get("/file.iso").await.body == mapping.0);

        let (mut response, _) = begin(&rig, "/file.iso").await;
        mapping.0.fill(2);
        assert!(read(&mut response).await.is_err(), "a mixture came whole");
        let tag = response.headers()["etag"].to_str().unwrap();
        let again = rig.ask("GET", "/file.iso", &[("range", "bytes=9-"), ("if-range", tag)]).await;
        assert!(again.status == 200 && again.body == mapping.0, "{}", again.status);
    }
}

#[tokio::test]
async fn a_hot_file_that_is_rewritten_through_a_mapping_is_served_as_it_is() {
    let rig = Rig::new();
    let mapping = Mapping::new(&rig.path("file"), 1000);
    sleep(SETTLED).await;
    let mut tag = String::new();
    for version in 2..6 {
        mapping.0.fill(version);
        sleep(Duration::from_millis(1)).await;
        let answer = rig.ask("GET", "/file", &[("if-none-match", &tag)]).await;
        assert!(answer.body == mapping.0, "version {version} got {}", answer.status);
        tag = rig.get("/file").await.header("etag").into();
    }
}

#[tokio::test]
async fn a_hot_file_is_gone_once_its_folder_has_been_moved_out() {
    let rig = Rig::new();
    fs::create_dir(rig.path("a")).unwrap();
    fs::write(rig.path("a/file"), "text").unwrap();
    sleep(SETTLED).await;
    for _ in 0..2 {
        assert_eq!(rig.get("/a/file").await.status, 200);
    }
    fs::rename(rig.path("a"), rig.path("../outside")).unwrap();
    symlink("../outside", rig.path("a")).unwrap();
    sleep(Duration::from_millis(1)).await;
    assert_eq!(rig.get("/a/file").await.status, 404);
}

#[tokio::test]
async fn an_append_in_mid_download_is_told_from_a_longer_copy() {
    type Change = fn(&File);
    fn append(file: &File) {
        file.write_all_at(b"more", LEN as u64).unwrap();
    }
    let cases: [(&str, Change, bool); 5] = [
        ("app.log", append, true),
        ("app.log.1", append, true),
        // An archive that grows was half of a copy.
        ("app.zip", append, false),
        (
            "same-end.log",
            |file| {
                append(file);
                file.write_all_at(b"other", 0).unwrap();
            },
            false,
        ),
        ("same-start.log", |file| file.write_all_at(&[0; 200], LEN as u64 - 100).unwrap(), false),
    ];
    let rig = Rig::new();
    let contents = random_bytes(LEN, 1);
    for (name, change, is_whole) in cases {
        let mut file = File::create(rig.path(name)).unwrap();
        file.write_all(&contents).unwrap();
        let (mut response, first) = begin(&rig, &format!("/{name}")).await;
        change(&file);
        match read(&mut response).await {
            Ok(rest) => assert!(is_whole && [first, rest].concat() == contents, "{name}"),
            Err(error) => assert!(!is_whole, "{name}: {error}"),
        }
    }
}

#[tokio::test]
async fn a_log_that_never_rests_is_served_as_far_as_it_went() {
    let rig = Rig::new();
    let names = ["small.log", "large.log", "events.jsonl", "capture"];
    let mut files = names.map(|name| File::create(rig.path(name)).unwrap());
    files[1].write_all(&random_bytes(1 << 20, 1)).unwrap();
    let (_stop, stopped) = mpsc::channel::<()>();
    let mut line = 0;
    let mut append = move || {
        line += 1;
        for file in &mut files {
            writeln!(file, "{line}").unwrap();
        }
    };
    append();
    thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
            append();
        }
    });

    let check = async |name: &str| {
        let before = fs::read(rig.path(name)).unwrap();
        let answer = rig.get(&format!("/{name}")).await;
        assert_eq!(answer.status, 200, "{name}");
        let after = fs::read(rig.path(name)).unwrap();
        assert!(answer.body.starts_with(&before) && after.starts_with(&answer.body), "{name}");
    };
    tokio::join!(check(names[0]), check(names[1]), check(names[2]), check(names[3]));
}
