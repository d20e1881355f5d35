//! Many connections each send small messages at a fixed rate, and the hub reads them all.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use quinn::{Connection, Endpoint, Incoming, RecvStream, SendStream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, sleep, sleep_until},
};

use super::{HUB_MESSAGES, Load, Reader, message};

pub(super) async fn hub(endpoint: Endpoint, load: Load) {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(read_all(incoming, load));
    }
}

/// Sends `count` messages on each connection. Returns how many the hub has read in all.
pub(super) async fn spokes(connections: Vec<Connection>, load: Load, count: u32) -> Result<u64> {
    let mut streams = Vec::new();
    for connection in &connections {
        streams.push(connection.open_uni().await?);
    }

    // The connections take turns, so the messages are spread as evenly as tokio's timer allows.
    let gap = load.period() / load.connections;
    let mut due = Instant::now();
    for serial in 0..count {
        let message = message(serial.into(), load.len);
        for stream in &mut streams {
            due += gap;
            if due > Instant::now() {
                sleep_until(due).await;
            }
            stream.write_all(&message).await?;
        }
    }

    // Ending each stream would cost the hub as much as a further message, so one connection asks.
    std::mem::forget(streams);
    let (mut question, mut answer) = connections[0].open_bi().await?;
    question.write_u64(u64::from(count) * u64::from(load.connections)).await?;
    Ok(answer.read_u64().await?)
}

async fn read_all(incoming: Incoming, load: Load) -> Result<()> {
    let connection = incoming.await?;
    let mut reader = Reader::new(connection.accept_uni().await?, load);
    tokio::spawn(async move { confirm(connection.accept_bi().await?).await });
    loop {
        reader.read_one().await?;
        HUB_MESSAGES.fetch_add(1, Relaxed);
    }
}

/// Answers with the hub's count of messages, once that has reached the number in the question.
async fn confirm((mut answer, mut question): (SendStream, RecvStream)) -> Result<()> {
    let sent = question.read_u64().await?;
    while HUB_MESSAGES.load(Relaxed) < sent {
        sleep(Duration::from_millis(1)).await;
    }
    Ok(answer.write_u64(HUB_MESSAGES.load(Relaxed)).await?)
}
