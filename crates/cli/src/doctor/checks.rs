//! The findings, each with the command that fixes it.

use qxdp_udp::probe::{Device, Privileges};
use serde_json::json;

use super::{
    Finding,
    Status::{Problem, Warning},
    host::Host,
};

pub(super) fn all(device: &Device, host: &Host, privileges: &Privileges) -> Vec<Finding> {
    // Interface names may hold characters that a shell would act on.
    let plain = device.name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let name = &if plain {
        device.name.clone()
    } else {
        format!("'{}'", device.name.replace('\'', r"'\''"))
    };
    vec![
        Finding::ok("kernel", &*host.kernel, format!("Linux {}", host.kernel)).unless(
            host.kernel_version() < (6, 1),
            Problem,
            "6.1 is the oldest supported",
            "install a newer kernel, for instance with `apt-get install linux-image-amd64`",
        ),
        driver(device),
        Finding::ok("link", device.running, if device.running { "up" } else { "down" }).unless(
            !device.running,
            Warning,
            "nothing moves until it has a carrier",
            format!("ip link set dev {name} up"),
        ),
        queues(device),
        Finding::ok("mtu", device.mtu, device.mtu.to_string()).unless(
            device.mtu > 3000,
            Warning,
            "most drivers then refuse native XDP, and packets over 3,822 bytes go through the kernel",
            format!("ip link set dev {name} mtu 3000"),
        ),
        modes(device, name),
        capabilities(privileges),
        locked_memory(device, host, privileges),
        Finding::ok("program", device.program.as_deref(), device.program.as_deref().unwrap_or("none attached")).unless(
            device.program.is_some(),
            Problem,
            "an interface runs one XDP program",
            format!("stop the process that attached it, or: ip link set dev {name} xdp off"),
        ),
        offloads(device, name),
        numa(host),
        interrupts(host),
        busy_polling(host, name),
        Finding::ok("firewall", false, "bypassed").unless(
            true,
            Warning,
            "nftables, iptables, NAT and tc do not apply to a port on AF_XDP",
            "qxdp serve --allow CIDR --deny CIDR --source-rate PPS --max-rate RATE",
        ),
    ]
}

fn driver(device: &Device) -> Finding {
    let controller = device.controller.as_deref().unwrap_or_default();
    Finding::ok("driver", device.driver.as_deref(), device.driver.as_deref().unwrap_or("unknown"))
        .unless(
            device.mac.is_none(),
            Problem,
            "not Ethernet",
            "name a device from `ip -brief link` that has a MAC address",
        )
        .unless(
            device.controller.is_some(),
            Warning,
            &format!("a port of {controller}, so its traffic goes through the kernel"),
            format!("qxdp doctor {controller}"),
        )
}

fn queues(device: &Device) -> Finding {
    let (rx, tx) = (device.rx_queues, device.tx_queues);
    let value = json!({ "rx": rx, "tx": tx, "rx_descriptors": device.rx_descriptors });
    Finding::ok(
        "queues",
        value,
        format!("{rx} receive and {tx} transmit; each receive queue gets a socket"),
    )
}

fn modes(device: &Device, name: &str) -> Finding {
    let Some(offers) = device.offers else {
        return Finding::ok(
            "xdp_modes",
            ["generic"],
            "generic; before Linux 6.3, only attaching shows the others",
        );
    };
    let offered = [("zero-copy", offers.zero_copy), ("native", offers.native), ("generic", true)];
    let modes: Vec<_> =
        offered.into_iter().filter(|&(_, offered)| offered).map(|(mode, _)| mode).collect();
    Finding::ok("xdp_modes", modes.clone(), modes.join(", ")).unless(
        !offers.native && device.mac.is_some(),
        Warning,
        "generic mode gains the least",
        format!("use the physical device beneath, if any: ip -d link show dev {name}"),
    )
}

fn capabilities(privileges: &Privileges) -> Finding {
    let missing = &privileges.missing;
    let summary = match missing.is_empty() {
        true => "CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF are held".into(),
        false => format!("missing {}", missing.join(", ")),
    };
    Finding::ok("capabilities", json!({ "missing": missing }), summary).unless(
        !missing.is_empty(),
        Problem,
        "attaching needs them",
        "sudo setcap cap_net_raw,cap_net_admin,cap_bpf+ep \"$(command -v qxdp)\"",
    )
}

fn locked_memory(device: &Device, host: &Host, privileges: &Privileges) -> Finding {
    let limit = privileges.lock_limit;
    let summary = limit.map_or("unlimited".into(), |limit| format!("{} KiB", limit / 1024));
    let value = json!({ "limit": limit, "least": device.least_memory, "free_huge_pages": host.free_huge_pages });
    let fix = "sudo prlimit --pid $$ --memlock=67108864:67108864";
    let below = |bytes| limit.is_some_and(|limit| limit < bytes);
    Finding::ok(
        "locked_memory",
        value,
        format!("{summary}, and {} free huge pages", host.free_huge_pages),
    )
    .unless(
        below(device.least_memory),
        Problem,
        &format!("the queues need {} KiB", device.least_memory / 1024),
        fix,
    )
    .unless(
        below((6 << 20) * device.rx_queues.min(10) as usize),
        Warning,
        "the rings will be smaller than the default",
        fix,
    )
}

fn offloads(device: &Device, name: &str) -> Finding {
    let hides_tags = device.strips_vlan_tags && device.has_vlans;
    let state = |on| if on { "on" } else { "off" };
    let value = json!({ "lro": device.large_receive_offload, "rxvlan": device.strips_vlan_tags });
    Finding::ok(
        "offloads",
        value,
        format!(
            "lro {}, rxvlan {}",
            state(device.large_receive_offload),
            state(device.strips_vlan_tags)
        ),
    )
    .unless(
        device.large_receive_offload,
        Warning,
        "drivers refuse native XDP under LRO",
        format!("ethtool -K {name} lro off"),
    )
    .unless(
        hides_tags,
        Warning,
        "XDP cannot see VLAN tags, so VLANs receive through the kernel",
        format!("ethtool -K {name} rxvlan off"),
    )
}

fn numa(host: &Host) -> Finding {
    let summary = match host.numa_node.zip(host.local_cores.as_ref()) {
        Some((node, cores)) => format!("node {node}; run the workers on cores {cores}"),
        None => "the device is tied to no node".into(),
    };
    Finding::ok("numa", host.numa_node, summary)
}

fn interrupts(host: &Host) -> Finding {
    let each: Vec<_> =
        host.interrupts.iter().map(|(irq, cores)| format!("{irq} on {cores}")).collect();
    let value: Vec<_> =
        host.interrupts.iter().map(|(irq, cores)| json!({ "irq": irq, "cores": cores })).collect();
    let distant = host.distant_interrupt();
    let (irq, local) = (distant.unwrap_or(0), host.local_cores.as_deref().unwrap_or_default());
    Finding::ok(
        "interrupts",
        value,
        if each.is_empty() { "none of its own".into() } else { each.join("; ") },
    )
    .unless(
        distant.is_some(),
        Warning,
        &format!("{irq} is on another NUMA node than the device"),
        format!("echo {local} > /proc/irq/{irq}/smp_affinity_list"),
    )
}

fn busy_polling(host: &Host, name: &str) -> Finding {
    let show = |value: Option<u64>| value.map_or("unknown".into(), |value| value.to_string());
    let (defer, flush) = (show(host.defer_hard_irqs), show(host.gro_flush_timeout));
    let value = json!({ "napi_defer_hard_irqs": host.defer_hard_irqs, "gro_flush_timeout": host.gro_flush_timeout });
    let folder = format!("/sys/class/net/{name}");
    let summary = format!(
        "napi_defer_hard_irqs is {defer}: empty polls before interrupts come back on. \
         gro_flush_timeout is {flush} ns: how long they stay off after each. With 0 for either, \
         interrupts compete with --wait busy-poll; for that mode alone, run: \
         echo 2 > {folder}/napi_defer_hard_irqs; echo 200000 > {folder}/gro_flush_timeout. \
         irq-suspend-timeout (Linux 6.13, set for each NAPI over netlink) keeps interrupts off \
         while a program polls through epoll; busy-poll polls its socket, so it has no effect"
    );
    Finding::ok("busy_polling", value, summary)
}
