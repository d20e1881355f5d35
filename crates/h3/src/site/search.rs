//! Runs a look-up as far as it needs to go, and again while its file is being written.

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Mutex, oneshot},
    time::{sleep, timeout},
};

use super::{
    coding::Codings,
    folder::{Found, Lookup},
    growth::Growth,
    reach::Reach,
    root::Root,
};
use crate::budget::{Account, disk};

/// How long a request waits for a file that is being written.
const WRITER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a request waits for a sibling's comparison, before it takes the plain file.
const DECODER_TIMEOUT: Duration = Duration::from_secs(1);

/// One sibling is decoded at a time, which bounds the memory and the CPU that decoders take.
static DECODER_TURN: Mutex<()> = Mutex::const_new(());

/// Finds what `lookup` names. The result is unsettled only once the wait for that is over.
///
/// The look-up that is left is the one that gave the result.
pub(super) async fn search(
    root: &Arc<Root>,
    lookup: &mut Arc<Lookup>,
    account: &Account,
) -> io::Result<Found> {
    let started = Instant::now();
    let mut seen: Option<Growth> = None;
    let mut has_waited_for_date = false;
    loop {
        let mut found = look_up(root, lookup, account).await?;
        if let Found::UncomparedSibling = found {
            let Ok(compared) = timeout(DECODER_TIMEOUT, decode(root, lookup)).await else {
                Arc::make_mut(lookup).codings = Codings::default();
                continue;
            };
            found = compared?;
        }
        match &found {
            &Found::Unsettled(pause, sighting) => {
                let growth = seen.map_or(sighting, |earlier| earlier.then(sighting));
                let is_first_sighting = seen.replace(growth).is_none();
                if started.elapsed() < WRITER_TIMEOUT || is_first_sighting {
                    sleep(pause).await;
                } else if growth.is_of_a_log() && !lookup.takes_growing_log {
                    Arc::make_mut(lookup).takes_growing_log = true;
                } else {
                    return Ok(found);
                }
            }
            Found::File { file, .. } if !has_waited_for_date && !lookup.takes_growing_log => {
                let Some(pause) = file.validators.provisional_for else {
                    return Ok(found);
                };
                has_waited_for_date = true;
                sleep(pause).await;
            }
            _ => return Ok(found),
        }
    }
}

/// Looks on this thread if the kernel has everything cached, and otherwise on a disk thread.
async fn look_up(root: &Arc<Root>, lookup: &Arc<Lookup>, account: &Account) -> io::Result<Found> {
    match root.find(lookup, Reach::Memory) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            let root = root.clone();
            let lookup = lookup.clone();
            disk::run(account, move || root.find(&lookup, Reach::Disk)).await
        }
        found => found,
    }
}

/// Looks on a thread that may compare siblings. The comparison goes on if this future is dropped.
async fn decode(root: &Arc<Root>, lookup: &Arc<Lookup>) -> io::Result<Found> {
    let turn = DECODER_TURN.lock().await;
    let (sender, found) = oneshot::channel();
    let root = root.clone();
    let lookup = lookup.clone();
    // A runtime that ends waits for its blocking threads, and a large sibling can take minutes.
    thread::Builder::new().name("qxdp-decoder".into()).spawn(move || {
        let found = root.find(&lookup, Reach::Decoder);
        drop(turn);
        _ = sender.send(found);
    })?;
    found.await.map_err(io::Error::other)?
}
