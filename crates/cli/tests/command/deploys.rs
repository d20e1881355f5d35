//! Files that change under their downloads.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    thread,
    time::Duration,
};

use qxdp_lab::{Process, random_bytes};

use crate::site::Site;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Copy,
    /// The same size, with the date put back.
    OverwriteInPlace,
    Append,
    Truncate,
    // A download goes on through these.
    Rename,
    SwapFolder,
    Link,
}

const CHANGES: [Change; 7] = [
    Change::Copy,
    Change::OverwriteInPlace,
    Change::Append,
    Change::Truncate,
    Change::Rename,
    Change::SwapFolder,
    Change::Link,
];

/// Changes `www/file`, and returns what it then holds.
fn apply(change: Change, site: &Site, old: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let path = site.path("www/file");
    let seed = random.u64(..);
    let fresh =
        random_bytes(*random.choice(&[old.len().max(300_000), 700_000, 1_000_000]).unwrap(), seed);
    let file = File::options().write(true).open(&path).unwrap();
    let aside = site.path(&format!("aside-{seed}"));
    match change {
        Change::Copy => fs::write(&path, fresh).unwrap(),
        Change::OverwriteInPlace => {
            let date = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&random_bytes(old.len(), seed), 0).unwrap();
            file.set_modified(date).unwrap();
        }
        Change::Append => file.write_all_at(&fresh[..1000], old.len() as u64).unwrap(),
        Change::Truncate => file.set_len(old.len() as u64 * 4 / 5).unwrap(),
        Change::Rename => {
            fs::write(&aside, fresh).unwrap();
            fs::rename(aside, &path).unwrap();
        }
        Change::SwapFolder => {
            fs::create_dir(&aside).unwrap();
            fs::write(aside.join("file"), fresh).unwrap();
            let previous = site.path("www").canonicalize().unwrap();
            symlink(aside, site.path("next")).unwrap();
            fs::rename(site.path("next"), site.path("www")).unwrap();
            fs::remove_dir_all(previous).unwrap();
        }
        Change::Link => fs::hard_link(&path, aside).unwrap(),
    }
    fs::read(path).unwrap()
}

#[test]
fn a_download_is_one_whole_version_or_an_error_whatever_is_done_to_the_file() {
    let site = Site::new();
    let mut random = fastrand::Rng::with_seed(14);
    let mut current = site.add("file", 1 << 20);
    site.shell("mv www first; ln -s first www");
    let (_server, origin) = site.serve_locally("--max-rate 40mbit");
    let mut whole = 0;
    let mut failed = 0;
    for round in 0..42 {
        let retries = random.choice([0, 0, 3]).unwrap();
        let killed = random.u8(..3) == 0;
        let changes = [CHANGES[round % CHANGES.len()], CHANGES[random.usize(..CHANGES.len())]];
        let changes = &changes[..random.usize(1..=2)];
        let line = format!("qxdp get -k {origin}/file -o copy --continue --retry {retries}");
        // The file has settled, so the download begins at once.
        thread::sleep(Duration::from_millis(110));
        let mut client = Process::spawn(&mut site.command(None, &line));
        thread::sleep(Duration::from_millis(random.u64(..150)));
        if killed {
            client.signal("KILL");
        }
        let mut versions = vec![current.clone()];
        for &change in changes {
            current = apply(change, &site, &current, &mut random);
            versions.push(current.clone());
        }
        let finished = if killed {
            client.finish();
            site.run(None, &line)
        } else {
            client.finish()
        };

        let story = format!("round {round}, {changes:?}, killed: {killed}, {finished:?}");
        let harmless = changes.iter().all(|change| CHANGES[4..].contains(change));
        if finished.code == Some(0) {
            assert!(versions.contains(&site.read("copy")), "wrong bytes in {story}");
            fs::remove_file(site.path("copy")).unwrap();
            whole += 1;
        } else {
            assert!(!harmless && retries == 0 && !site.path("copy").exists(), "{story}");
            failed += 1;
        }
    }
    println!("{whole} downloads were whole, and {failed} failed");
    assert!(whole >= 20);
}
