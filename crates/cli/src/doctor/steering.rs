//! The flow-steering rule that brings a port's packets to the queues that a process owns.

use qxdp_udp::internal::probe::Device;
use serde_json::json;

use super::finding::{Finding, Status};

pub(super) fn finding(device: &Device, queues: &[u32], port: Option<u16>) -> Finding {
    let commands = commands(device, queues, port);
    let summary = format!("{} of {} queues are chosen", queues.len(), device.rx_queues);
    Finding::ok("flow_steering", json!({ "queues": queues, "commands": commands }), summary).unless(
        !commands.is_empty(),
        Status::Warning,
        "without a rule, packets that reach the others come through the kernel",
        commands.join("; "),
    )
}

/// A rule names one queue, or an RSS context that spreads flows over several.
fn commands(device: &Device, queues: &[u32], port: Option<u16>) -> Vec<String> {
    if queues.len() == device.rx_queues as usize {
        return Vec::new();
    }
    let name = device.shell_name();
    let port = port.map_or("PORT".into(), |port| port.to_string());
    let mut commands = vec![format!("ethtool -K {name} ntuple on")];
    let target = match queues {
        [only] => format!("action {only}"),
        _ => {
            let last = queues.last().copied().unwrap_or(0);
            let weight = |queue| if queues.contains(&queue) { "1" } else { "0" };
            let weights = (0..=last).map(weight).collect::<Vec<_>>().join(" ");
            commands.push(format!(
                "context=$(ethtool -X {name} context new weight {weights} | grep -o '[0-9]*$')"
            ));
            "context $context".into()
        }
    };
    let rule = |family| format!("ethtool -N {name} flow-type {family} dst-port {port} {target}");
    commands.extend(["udp4", "udp6"].map(rule));
    commands
}
