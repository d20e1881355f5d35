//! The hub publishes messages at a fixed rate, and sends each of them to every subscriber.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bytes::Bytes;
use quinn::{Connection, Endpoint, Incoming};
use tokio::{sync::broadcast, task::JoinSet, time::interval};

use super::{HUB_MESSAGES, Load, Reader, message};

/// A subscriber that falls behind by this many messages loses its connection, which voids the run.
const BACKLOG_MESSAGES: usize = 1024;

pub(super) async fn hub(endpoint: Endpoint, load: Load) {
    let topic = broadcast::Sender::new(BACKLOG_MESSAGES);
    tokio::spawn(publish(topic.clone(), load));
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(forward(incoming, topic.clone()));
    }
}

/// Has each connection subscribe and read `count` messages. Returns how many arrived in all.
pub(super) async fn spokes(connections: Vec<Connection>, load: Load, count: u32) -> Result<u64> {
    let mut subscribers = JoinSet::new();
    for connection in connections {
        subscribers.spawn(subscribe(connection, load, count));
    }
    let mut arrived = 0;
    for reader in subscribers.join_all().await {
        // Dropping the stream would send the hub a packet that is no part of the work.
        std::mem::forget(reader?);
        arrived += u64::from(count);
    }
    Ok(arrived)
}

async fn publish(topic: broadcast::Sender<Bytes>, load: Load) {
    let mut ticks = interval(load.period());
    for serial in 0.. {
        ticks.tick().await;
        // Sending fails only while there is no subscriber.
        _ = topic.send(message(serial, load.len).into());
    }
}

/// A client subscribes by opening a stream, and gets the messages on that stream.
async fn forward(incoming: Incoming, topic: broadcast::Sender<Bytes>) -> Result<()> {
    let connection = incoming.await?;
    let (mut stream, _request) = connection.accept_bi().await?;
    let mut messages = topic.subscribe();
    loop {
        stream.write_chunk(messages.recv().await?).await?;
        HUB_MESSAGES.fetch_add(1, Relaxed);
    }
}

async fn subscribe(connection: Connection, load: Load, count: u32) -> Result<Reader> {
    let (mut request, stream) = connection.open_bi().await?;
    request.finish()?;
    let mut reader = Reader::new(stream, load);
    for _ in 0..count {
        reader.read_one().await?;
    }
    Ok(reader)
}
