//! The findings, each with the command that fixes it.

use quinn_xdp::Datapath;
use qxdp_udp::internal::probe::{Device, Obstacle, Ruling, Survey, Suspension, Treatment};
use serde_json::json;

use super::{
    finding::{
        Finding,
        Status::{Problem, Warning},
    },
    host::Host,
};

/// Every finding for one NIC. `shares` says that the process will own only some of its queues.
pub(super) fn all(survey: &Survey, host: &Host, shares: bool) -> Vec<Finding> {
    let device = &survey.device;
    let name = &device.shell_name();
    vec![
        kernel(device, host),
        driver(survey),
        link(device),
        queues(device),
        mtu(survey),
        modes(survey),
        capabilities(&survey.missing_capabilities),
        locked_memory(survey, host),
        program(survey, shares),
        offloads(survey),
        numa(host),
        interrupts(host),
        busy_polling(host, name),
        irq_suspend(&survey.suspension),
        checksum_offload(survey),
        Finding::ok("firewall", true, "what it refuses to a kernel socket, it refuses on AF_XDP"),
        netfilter(survey),
    ]
}

impl Finding {
    /// Marks the finding if a better mode is held back by an obstacle whose fix mentions `setting`.
    fn unless_in_the_way(mut self, survey: &Survey, setting: &str) -> Self {
        for (_, Obstacle { reason, fix, .. }) in &survey.forecast.passed {
            if let Some(fix) = fix.as_deref() {
                self = self.unless(fix.contains(setting), Warning, reason, fix);
            }
        }
        self
    }
}

fn kernel(device: &Device, host: &Host) -> Finding {
    Finding::ok("kernel", &*host.kernel, format!("Linux {}", host.kernel)).unless(
        device.kernel < (6, 1),
        Problem,
        "6.1 is the oldest supported",
        "install a newer kernel, for instance with `apt-get install linux-image-amd64`",
    )
}

fn link(device: &Device) -> Finding {
    let state = if device.running { "up" } else { "down" };
    Finding::ok("link", device.running, state).unless(
        !device.running,
        Warning,
        "nothing moves until it has a carrier",
        format!("ip link set dev {} up", device.shell_name()),
    )
}

fn driver(survey: &Survey) -> Finding {
    let device = &survey.device;
    let controller = device.controller.as_deref().unwrap_or_default();
    let mut summary = device.driver.clone().unwrap_or("unknown".into());
    if let Some((major, minor)) = device.own_version.filter(|_| survey.known_driver) {
        summary += &format!(" {major}.{minor}");
    }
    if !survey.known_driver {
        summary += ", whose source we have not read";
    } else if survey.resets_link {
        summary += ", which resets the link on attaching and detaching";
    }
    Finding::ok("driver", device.driver.as_deref(), summary)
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

fn mtu(survey: &Survey) -> Finding {
    let mtu = survey.device.mtu;
    let mut summary = mtu.to_string();
    if let Some(longest) = survey.forecast.longest_packet
        && longest < mtu as usize
    {
        summary += &format!("; packets over {longest} bytes go through the kernel");
    }
    Finding::ok("mtu", mtu, summary).unless_in_the_way(survey, " mtu ")
}

fn program(survey: &Survey, shares: bool) -> Finding {
    match &survey.occupant {
        None => Finding::ok("program", None::<&str>, "none attached"),
        Some(occupant) => Finding::ok("program", &*occupant.program, &occupant.program).unless(
            !(shares && occupant.is_shared),
            Problem,
            "an interface runs one XDP program",
            &occupant.advice,
        ),
    }
}

/// The port's treatment, under netfilter and all else that the host could judge it by.
fn netfilter(survey: &Survey) -> Finding {
    let Some(rulings) = survey.policy else {
        return Finding::ok("netfilter", None::<&str>, "reading the rules takes CAP_NET_ADMIN");
    };
    let describe = |ruling: Ruling| {
        let treatment = match ruling.treatment {
            Treatment::Direct => "direct",
            Treatment::Leased => "tracked",
            Treatment::Kernel => "kernel",
        };
        let cause = Some(ruling.cause).filter(|cause| !cause.is_empty());
        json!({ "treatment": treatment, "cause": cause })
    };
    let mut value = describe(rulings.strictest());
    value["inbound"] = describe(rulings.inbound);
    value["outbound"] = describe(rulings.outbound);
    Finding::ok("netfilter", value, rulings.to_string()).unless(
        rulings.strictest().treatment == Treatment::Kernel,
        Warning,
        "AF_XDP gains nothing there",
        "exempt the port from that policy, or serve with --bypass-host-policy; \
         --port N shows whether one port is concerned",
    )
}

fn queues(device: &Device) -> Finding {
    let rx = device.rx_queues;
    let tx = device.tx_queues;
    let value = json!({ "rx": rx, "tx": tx, "rx_descriptors": device.rx_descriptors });
    Finding::ok(
        "queues",
        value,
        format!("{rx} receive and {tx} transmit; each receive queue gets a socket"),
    )
}

/// The modes that the device offers, best first.
fn offered_modes(survey: &Survey) -> Vec<&'static str> {
    // Before Linux 6.3 the driver cannot say, so the forecast from the table of drivers does.
    let offers = survey.device.offers;
    let forecast = survey.forecast.datapath;
    let mut modes = Vec::new();
    if offers.map_or(forecast == Datapath::ZeroCopy, |offers| offers.zero_copy) {
        modes.push("zero-copy");
    }
    let forecasts_native = matches!(forecast, Datapath::ZeroCopy | Datapath::Native);
    if offers.map_or(forecasts_native, |offers| offers.native) {
        modes.push("native");
    }
    modes.push("generic");
    modes
}

fn modes(survey: &Survey) -> Finding {
    let Survey { device, forecast, .. } = survey;
    let modes = offered_modes(survey);
    let finding = |outcome: &str| {
        let summary = format!("{}; `auto` should come to {outcome}", modes.join(", "));
        Finding::ok("xdp_modes", modes.clone(), summary)
    };
    let anyway = "stay on kernel sockets, or use --xdp-mode generic, which slows other programs";
    let mut outcome = forecast.datapath.to_string();
    match &survey.occupant {
        Some(occupant) if occupant.is_shared && occupant.is_generic => {
            let why = format!("not native, because {}", Obstacle::generic_hook());
            return finding("kernel").unless(true, Warning, &why, &occupant.advice);
        }
        Some(occupant) if !occupant.is_shared => outcome += " once the XDP hook is free",
        _ => {}
    }
    if device.offers.is_none() && !survey.known_driver {
        outcome += " at best, and to kernel if the driver has no XDP";
    }
    let finding = finding(&outcome);
    let Some((mode, obstacle)) = forecast.passed.last().filter(|_| device.mac.is_some()) else {
        return finding;
    };
    // A mode that the driver simply lacks is worth a warning only if no other mode is left.
    let wrong = forecast.datapath == Datapath::Kernel || !obstacle.absent;
    let otherwise = match survey.unlimited.datapath {
        Datapath::Kernel => anyway,
        _ => "see the locked memory below",
    };
    let why = format!("not {mode}, because {}", obstacle.reason);
    finding.unless(wrong, Warning, &why, obstacle.fix.as_deref().unwrap_or(otherwise))
}

fn capabilities(missing: &[&str]) -> Finding {
    let summary = if missing.is_empty() {
        "CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF are held".into()
    } else {
        format!("missing {}", missing.join(", "))
    };
    Finding::ok("capabilities", json!({ "missing": missing }), summary)
        .unless(
            qxdp_udp::internal::is_in_user_namespace(),
            Problem,
            "the capabilities of a user namespace cannot load an XDP program",
            "use a rootful container with `--userns=host`, `hostUsers: true` in Kubernetes, or \
             PrivateUsers=no under systemd",
        )
        .unless(
            !missing.is_empty(),
            Problem,
            "attaching needs them",
            "sudo setcap cap_net_raw,cap_net_admin,cap_bpf+ep \"$(command -v qxdp)\"",
        )
}

fn locked_memory(survey: &Survey, host: &Host) -> Finding {
    let limit = survey.lock_limit;
    let least = survey.least_memory;
    let wanted = survey.unlimited.memory.unwrap_or(least);
    let summary = format!(
        "{}, and {} free huge pages; the frames take {} MiB by default",
        limit.map_or("unlimited".into(), |limit| format!("{} KiB", limit / 1024)),
        host.free_huge_pages,
        wanted.div_ceil(1 << 20),
    );
    let value = json!({
        "limit": limit,
        "least": least,
        "default": wanted,
        "free_huge_pages": host.free_huge_pages,
    });
    let enough = wanted.max(64 << 20);
    let fix = &format!("sudo prlimit --pid $$ --memlock={enough}:{enough}");
    let below = |bytes| limit.is_some_and(|limit| limit < bytes);
    let steps_down = survey.forecast.datapath != survey.unlimited.datapath;
    Finding::ok("locked_memory", value, summary)
        .unless(below(least), Problem, &format!("the queues need {} KiB", least / 1024), fix)
        .unless(steps_down, Warning, "that is too little for zero-copy", fix)
        .unless(below(wanted), Warning, "the rings will be smaller than the default", fix)
}

fn offloads(survey: &Survey) -> Finding {
    let device = &survey.device;
    let state = |on| if on { "on" } else { "off" };
    let lro = device.large_receive_offload;
    let gro = device.hardware_gro;
    let rxvlan = device.strips_vlan_tags;
    let value = json!({ "lro": lro, "rx_gro_hw": gro, "rxvlan": rxvlan });
    let summary = format!("lro {}, rx-gro-hw {}, rxvlan {}", state(lro), state(gro), state(rxvlan));
    Finding::ok("offloads", value, summary).unless_in_the_way(survey, "ethtool -K")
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
    let irq = distant.unwrap_or(0);
    let local = host.local_cores.as_deref().unwrap_or_default();
    let summary = if each.is_empty() { "none of its own".into() } else { each.join("; ") };
    Finding::ok("interrupts", value, summary).unless(
        distant.is_some(),
        Warning,
        &format!("{irq} is on another NUMA node than the device"),
        format!("echo {local} > /proc/irq/{irq}/smp_affinity_list"),
    )
}

fn busy_polling(host: &Host, name: &str) -> Finding {
    let show = |value: Option<u64>| value.map_or("unknown".into(), |value| value.to_string());
    let defer = show(host.defer_hard_irqs);
    let flush = show(host.gro_flush_timeout);
    let value = json!({
        "napi_defer_hard_irqs": host.defer_hard_irqs,
        "gro_flush_timeout": host.gro_flush_timeout,
    });
    let folder = format!("/sys/class/net/{name}");
    let summary = format!(
        "napi_defer_hard_irqs is {defer}: empty polls before interrupts come back on. \
         gro_flush_timeout is {flush} ns: how long they stay off after each. With 0 for either, \
         interrupts compete with --wait busy-poll; for that mode alone, run: \
         echo 2 > {folder}/napi_defer_hard_irqs; echo 200000 > {folder}/gro_flush_timeout"
    );
    Finding::ok("busy_polling", value, summary)
}

/// The settings delay other programs' packets a little, so lacking them is no warning.
fn irq_suspend(suspension: &Suspension) -> Finding {
    const SETTINGS: &str =
        r#""defer-hard-irqs": 10, "gro-flush-timeout": 20000, "irq-suspend-timeout": 20000000"#;
    let (state, summary) = match suspension {
        Suspension::Ready => {
            ("ready", "every queue has the settings for --wait irq-suspend".into())
        }
        Suspension::Impossible(reason) => {
            ("impossible", format!("--wait irq-suspend would be adaptive, because {reason}"))
        }
        Suspension::Unset(ids) => {
            let ids = ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ");
            let summary = format!(
                "--wait irq-suspend would be adaptive; for that mode alone, run: for id in {ids}; \
                 do ynl --family netdev --do napi-set --json '{{\"id\": '$id', {SETTINGS}}}'; done"
            );
            ("unset", summary)
        }
    };
    Finding::ok("irq_suspend", state, summary)
}

fn checksum_offload(survey: &Survey) -> Finding {
    let obstacle = survey.device.offload_obstacle(survey.forecast.datapath == Datapath::ZeroCopy);
    let summary = obstacle.map_or("--checksum-offload would take effect".into(), |reason| {
        format!("--checksum-offload would do nothing, because {reason}")
    });
    Finding::ok("tx_checksum", obstacle.is_none(), summary)
}
