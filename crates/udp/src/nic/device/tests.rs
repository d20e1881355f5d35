//! The decisions for each driver, on the facts that such a device reports out of the box.

use super::{
    drivers::{DRIVERS, Need},
    *,
};
use crate::{
    modes::Datapath::{self, Generic, Kernel, Native, ZeroCopy},
    nic::{budget::Limits, program::Hook},
    options::Options,
};

const MIB: usize = 1 << 20;

/// A device on Linux 6.12 that uses every channel it has. `offers` names its XDP features.
fn device(driver: &str, mtu: u32, queues: u32, ring: u32, offers: &str) -> Device {
    Device {
        name: "eth0".into(),
        mac: Some([2; 6]),
        driver: Some(driver.into()),
        kernel: (6, 12),
        cpus: 64,
        mtu,
        rx_queues: queues,
        tx_queues: queues,
        channels: Some(Channels {
            rx: queues,
            tx: queues,
            max_rx: queues,
            max_tx: queues,
            combined: true,
        }),
        rx_descriptors: Some(ring),
        offers: Some(Offers {
            native: offers.contains("native"),
            zero_copy: offers.contains("zero-copy"),
            frags: offers.contains("frags"),
            tx_checksum: offers.contains("checksum"),
            zero_copy_chain: if matches!(driver, "ice" | "i40e") { 8 } else { 1 },
        }),
        ..Device::default()
    }
}

fn on_6_1(device: Device) -> Device {
    Device { kernel: (6, 1), offers: None, ..device }
}

fn mlx5(queues: u32) -> Device {
    device("mlx5_core", 1500, queues, 1024, "native zero-copy frags")
}

fn gve(mtu: u32, queues: u32) -> Device {
    let channels = Channels { rx: queues, tx: queues, max_rx: 16, max_tx: 16, combined: false };
    Device { channels: Some(channels), ..device("gve", mtu, queues, 1024, "native zero-copy") }
}

fn forecast(device: &Device) -> Forecast {
    device.forecast(&Options::new("eth0"), Limits::default())
}

#[test]
fn each_device_gets_its_best_safe_mode_and_the_fix_for_a_better_one() {
    const ALL: &str = "native zero-copy frags";
    let amazon =
        |mtu, offers| Device { own_version: Some((2, 17)), ..device("ena", mtu, 8, 1024, offers) };
    let netvsc = device("hv_netvsc", 1500, 8, 9362, "native");
    let with_port = |device: &Device, queues| Device {
        widest_port: Some(("vf0".into(), queues)),
        ..device.clone()
    };
    let ixgbe = device("ixgbe", 1500, 63, 512, "native zero-copy");
    let bnxt = device("bnxt_en", 1500, 8, 511, "native frags");
    let apart = Channels { rx: 8, tx: 8, max_rx: 32, max_tx: 32, combined: false };
    let bond = device("bonding", 1500, 16, 0, "native");
    let cases: &[(Device, Datapath, &str)] = &[
        (mlx5(63), ZeroCopy, ""),
        (Device { mtu: 9000, ..mlx5(63) }, Native, "ip link set dev eth0 mtu 3498"),
        (on_6_1(Device { mtu: 9000, ..mlx5(63) }), Kernel, "ip link set dev eth0 mtu 3498"),
        (Device { large_receive_offload: true, ..mlx5(16) }, Kernel, "ethtool -K eth0 lro off"),
        (Device { controller: Some("bond0".into()), ..mlx5(16) }, Native, "traffic of bond0"),
        (device("ice", 1500, 64, 2048, ALL), ZeroCopy, ""),
        (device("ice", 9000, 64, 2048, ALL), Native, "mtu 3046"),
        (on_6_1(device("ice", 1500, 64, 2048, "")), ZeroCopy, ""),
        (device("i40e", 1500, 64, 512, ALL), ZeroCopy, ""),
        (device("i40e", 9000, 64, 512, ALL), Native, "mtu 3046"),
        (ixgbe.clone(), ZeroCopy, ""),
        (Device { mtu: 9000, ..ixgbe.clone() }, Kernel, "mtu 3050"),
        (Device { has_virtual_functions: true, ..ixgbe.clone() }, Kernel, "SR-IOV"),
        (Device { cpus: 192, ..ixgbe }, Kernel, "more than 128 CPUs"),
        (
            Device { channels: None, ..device("ixgbevf", 1500, 2, 512, "native") },
            Native,
            "no zero-copy",
        ),
        (device("igb", 1500, 8, 256, "native"), Native, "no zero-copy"),
        (
            Device { kernel: (7, 3), ..device("igb", 1500, 8, 256, "native zero-copy") },
            ZeroCopy,
            "",
        ),
        (device("igc", 1500, 4, 256, "native zero-copy"), ZeroCopy, ""),
        (device("igc", 1600, 4, 256, "native zero-copy"), Kernel, "mtu 1500"),
        (bnxt.clone(), Native, "no zero-copy"),
        (Device { mtu: 9000, ..bnxt.clone() }, Native, "no zero-copy"),
        (Device { channels: Some(apart), ..bnxt }, Kernel, "ethtool -L eth0 rx 0 tx 0 combined 8"),
        (device("ena", 9001, 8, 1024, ""), Kernel, "mtu 3498; ethtool -L eth0 combined 4"),
        (on_6_1(device("ena", 1500, 8, 1024, "")), Kernel, "ethtool -L eth0 combined 4"),
        (amazon(9001, ALL), Native, "mtu 3498"),
        (amazon(1500, ALL), ZeroCopy, ""),
        (on_6_1(amazon(9001, "")), Native, "mtu 3498"),
        (gve(1460, 16), Kernel, "`ethtool -L eth0 rx 8 tx 8`"),
        (gve(1460, 8), ZeroCopy, ""),
        (gve(8896, 8), Kernel, "mtu 2032"),
        (Device { hardware_gro: true, ..gve(1460, 8) }, Kernel, "ethtool -K eth0 rx-gro-hw off"),
        (on_6_1(gve(1460, 8)), Kernel, "no native XDP"),
        (netvsc.clone(), Native, "no zero-copy"),
        (Device { large_receive_offload: true, ..netvsc.clone() }, Kernel, "lro off"),
        (with_port(&netvsc, 8), Kernel, "virtual function vf0"),
        (device("mana", 1500, 16, 512, "native"), Native, "no zero-copy"),
        (device("mana", 9000, 16, 512, "native"), Kernel, "mtu 3506"),
        (device("virtio_net", 1500, 4, 256, "native frags"), Native, "no zero-copy"),
        (device("virtio_net", 9000, 4, 256, ALL), Native, "mtu 3506"),
        (on_6_1(device("virtio_net", 9000, 4, 256, "")), Kernel, "mtu 3506"),
        (on_6_1(device("veth", 9000, 1, 0, "")), Native, "no zero-copy"),
        (device("netkit", 1500, 1, 0, ""), Kernel, "no native XDP"),
        (with_port(&bond, 16), Kernel, "a bond cannot deliver"),
        (on_6_1(device("bridge", 1500, 1, 0, "")), Kernel, "no native XDP"),
        (on_6_1(device("macvlan", 1500, 1, 0, "")), Kernel, "no native XDP"),
        (device("sfc", 1500, 8, 1024, "native"), Native, "no zero-copy"),
    ];
    for (device, datapath, advice) in cases {
        let forecast = forecast(device);
        let last =
            forecast.passed.last().map(|(_, obstacle)| obstacle.to_string()).unwrap_or_default();
        assert!(
            forecast.datapath == *datapath && last.contains(advice),
            "{device:?}\n{forecast:?}"
        );
    }
    for row in DRIVERS {
        assert!(
            cases.iter().any(|(device, ..)| std::ptr::eq(device.facts(), row)),
            "no case for {}",
            row.name
        );
    }
}

#[test]
fn a_mode_that_would_do_harm_is_never_tried() {
    let azure = Device {
        widest_port: Some(("vf0".into(), 8)),
        ..device("hv_netvsc", 1500, 8, 0, "native")
    };
    for (device, harmful) in [
        (azure, true),
        (device("bonding", 1500, 16, 0, "native"), true),
        (on_6_1(device("virtio_net", 9000, 1, 256, "")), true),
        (gve(1460, 16), false),
    ] {
        assert_eq!(device.native_obstacle().unwrap().harmful, harmful, "{device:?}");
    }
    assert_eq!(Device { mtu: 9000, ..mlx5(8) }.native_hooks(), [Hook::NativeWithFrags]);
}

#[test]
fn generic_mode_is_refused_above_a_port_with_more_queues() {
    let bond = |port_queues| Device {
        widest_port: Some(("port0".into(), port_queues)),
        ..device("bonding", 1500, 16, 0, "native")
    };
    assert_eq!(bond(16).generic_obstacle(), None);
    assert_eq!(bond(63).generic_obstacle().unwrap().fix.unwrap(), "ethtool -L port0 combined 16");
}

#[test]
fn amazons_ena_needs_half_its_queues_before_2_17() {
    let ena = |release, offers| Device {
        own_version: Some(release),
        ..device("ena", 1500, 8, 1024, offers)
    };
    for old in [ena((2, 16), ""), on_6_1(ena((2, 16), ""))] {
        let fix = old.native_obstacle().and_then(|obstacle| obstacle.fix);
        assert_eq!(fix.as_deref(), Some("ethtool -L eth0 combined 4"), "{old:?}");
    }
    assert_eq!(ena((2, 17), "native").native_obstacle(), None);
}

#[test]
fn a_gve_that_offers_no_xdp_is_advised_a_newer_kernel_and_not_fewer_queues() {
    let c3 = Device { offers: device("gve", 1460, 16, 1024, "").offers, ..gve(1460, 16) };
    let obstacle = c3.native_obstacle().unwrap();
    assert_eq!(obstacle.fix, None);
    assert!(obstacle.reason.contains("C3") && obstacle.reason.contains("Linux 7.3"), "{obstacle}");
}

#[test]
fn many_queues_fit_the_usual_lock_limit_or_are_left_to_the_kernel() {
    let limits = Limits { locked: Some(8 * MIB), ..Limits::default() };
    for (queues, datapath) in [(63, Native), (64, Native), (128, Native), (256, Kernel)] {
        let forecast = mlx5(queues).forecast(&Options::new("eth0"), limits);
        assert_eq!(forecast.datapath, datapath, "{queues} queues");
        assert_eq!(forecast.memory.is_some_and(|bytes| bytes <= 8 * MIB), datapath == Native);
    }
}

#[test]
fn jumbo_packets_take_chains_wherever_that_is_safe() {
    const ALL: &str = "native zero-copy frags";
    let jumbo = |driver, kernel, offers| Device { kernel, ..device(driver, 9000, 8, 1024, offers) };
    let old = (6, 12);
    let new = (7, 3);
    let ice = jumbo("ice", new, ALL);
    let unchained = ice.offers.map(|offers| Offers { zero_copy_chain: 1, ..offers });
    for (device, datapath, longest) in [
        (ice.clone(), ZeroCopy, 9216),
        (jumbo("i40e", new, ALL), ZeroCopy, 9216),
        (jumbo("ice", old, ALL), Native, 9216),
        (jumbo("i40e", old, ALL), Native, 9216),
        (Device { offers: unchained, ..ice.clone() }, Native, 9216),
        (Device { mtu: 9700, ..ice.clone() }, Native, 9216),
        (Device { mtu: 1500, ..ice.clone() }, ZeroCopy, 3822),
        (jumbo("mlx5_core", new, ALL), Native, 9216),
        (jumbo("virtio_net", new, ALL), Native, 9216),
        (Device { own_version: Some((2, 17)), ..jumbo("ena", old, ALL) }, Native, 9216),
        (on_6_1(jumbo("veth", old, "")), Native, 3000),
        (Device { mtu: 1500, ..jumbo("veth", new, "native frags") }, Native, 1774),
    ] {
        let forecast = forecast(&device);
        let outcome = (forecast.datapath, forecast.longest_packet);
        assert_eq!(outcome, (datapath, Some(longest)), "{device:?}");
    }

    let options = Options::new("eth0");
    for (driver, longest) in [("ena", 9216), ("netkit", 3822)] {
        let device = jumbo(driver, old, "");
        let plan = device.copy_plan(&options, Limits::default()).unwrap();
        assert_eq!(device.longest_steered_packet(Generic, &plan), longest, "{driver}");
    }
    for options in [
        Options { frame_size: Some(2048), ..options.clone() },
        Options { rx_ring: Some(2), ..options },
    ] {
        assert!(ice.zero_copy_plan(&options, Limits::default()).is_err());
        let plan = ice.copy_plan(&options, Limits::default()).unwrap();
        assert!((0..8).all(|queue| plan.layout(queue).check().is_ok()), "{plan:?}");
    }
}

#[test]
fn zero_copy_has_the_devices_ring_in_reserve_on_every_queue() {
    for queues in 1..=128 {
        for ring in [64, 256, 511, 1024, 2048, 8192] {
            let device = Device { rx_descriptors: Some(ring), ..mlx5(queues) };
            let plan = device.zero_copy_plan(&Options::new("eth0"), Limits::default()).unwrap();
            for layout in (0..queues).map(|queue| plan.layout(queue)) {
                assert!(
                    layout.rx_reserve >= ring.max(256) + 64 && layout.rx_ring >= 512,
                    "{layout:?}"
                );
            }
            assert!(device.largest_safe_ring(&plan) >= Some(ring));
        }
    }
}

#[test]
fn too_little_memory_steps_down_and_names_a_limit_that_is_enough() {
    let device = mlx5(16);
    let options = Options::new("eth0");
    let locked = |bytes| Limits { locked: Some(bytes), ..Limits::default() };
    let budget = |bytes| Options { memory_budget: Some(bytes), ..options.clone() };
    for (options, limits, advice) in [
        (options.clone(), locked(64 * MIB), "raise it to 73 MiB (`ulimit -l 74752`"),
        (budget(32 * MIB), Limits::default(), "raise the budget to 73 MiB"),
        (
            options.clone(),
            Limits { available: Some(128 * MIB), ..Limits::default() },
            "memory budget of 73 MiB",
        ),
    ] {
        let forecast = device.forecast(&options, limits);
        assert!(
            forecast.datapath == Native && forecast.passed[0].1.reason.contains(advice),
            "{forecast:?}"
        );
        assert!(forecast.memory <= options.memory_budget.or(Some(64 * MIB)));
    }
    for (options, limits) in
        [(options.clone(), locked(73 * MIB)), (budget(73 * MIB), Limits::default())]
    {
        let forecast = device.forecast(&options, limits);
        assert!(forecast.datapath == ZeroCopy && forecast.memory <= Some(73 * MIB), "{forecast:?}");
    }
}

#[test]
fn only_the_drivers_that_stall_go_without_preferred_busy_polling() {
    for (driver, prefers) in
        [("mlx5_core", true), ("ice", true), ("i40e", true), ("igb", false), ("virtio_net", false)]
    {
        let device = device(driver, 1500, 4, 256, "native zero-copy");
        assert_eq!(
            [ZeroCopy, Native].map(|mode| device.can_prefer_busy_poll(mode)),
            [prefers, true],
            "{driver}"
        );
    }
}

#[test]
fn the_queues_in_use_are_counted_where_the_driver_cannot_be_asked() {
    let sysfs = tempfile::tempdir().unwrap();
    let name = "no such vf";
    let link =
        Link { index: 7, name: name.into(), mac: Some([2; 6]), queues: (8, 8), ..Link::default() };
    let folder = sysfs.path().join(name);
    for queue in ["rx-0", "rx-1", "tx-0"] {
        fs::create_dir_all(folder.join("queues").join(queue)).unwrap();
    }
    fs::write(folder.join("address"), "02:02:02:02:02:02\n").unwrap();
    for (index, expected) in [("7\n", (2, 1)), ("8\n", (8, 8))] {
        fs::write(folder.join("ifindex"), index).unwrap();
        assert_eq!(queues(sysfs.path(), &link), expected);
    }
}

/// The manual is not part of the published package.
fn assert_in_manual(rows: impl Iterator<Item = String>) {
    let manual =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/drivers.md")).unwrap();
    let table: String = rows.map(|row| row + "\n").collect();
    assert!(manual.contains(&format!("---|\n{table}\n")), "docs/drivers.md should have:\n{table}");
}

#[test]
fn the_manual_has_the_table_of_drivers() {
    assert_in_manual(DRIVERS.iter().map(|row| {
        let since = |version: Option<Version>| {
            version.map_or("no".into(), |(major, minor)| format!("{major}.{minor}"))
        };
        let need = |need: &Need| match need {
            Need::HalfTheQueues => Some("at most half the queues".into()),
            Need::HalfTheQueuesBefore(version) => {
                Some(format!("at most half the queues before {}", since(Some(*version))))
            }
            Need::GqiBefore(version) => {
                Some(format!("GQI queues before {} (C3 has DQO)", since(Some(*version))))
            }
            Need::EqualQueues => Some("as many RX as TX queues".into()),
            Need::CombinedChannels => Some("combined channels".into()),
            Need::NoLro => Some("LRO off".into()),
            Need::NoHardwareGro => Some("hardware GRO off".into()),
            Need::NoSriov => Some("SR-IOV off".into()),
            Need::MostCpus(most) => Some(format!("at most {most} CPUs")),
            Need::NoPorts => Some("no device beneath it".into()),
            Need::MtuCheckedByUs => None,
        };
        let native = row.native_since.filter(|_| row.name != "bonding");
        let cells = [
            format!("{}{}", row.name, if row.out_of_tree { " (Amazon's)" } else { "" }),
            if row.tested { "**run**" } else { "read" }.into(),
            since(native),
            native.map(|_| row.mtu.to_string()).unwrap_or_default(),
            since(row.frags_since),
            since(row.zero_copy.map(|facts| facts.since)),
            row.zero_copy.map(|facts| facts.ring.to_string()).unwrap_or_default(),
            if row.resets { "yes" } else { "no" }.into(),
            row.needs
                .iter()
                .filter(|_| native.is_some())
                .filter_map(need)
                .collect::<Vec<_>>()
                .join(", "),
        ];
        format!("| {} |", cells.join(" | "))
    }));
}

#[test]
fn the_manual_has_the_memory_of_each_queue_count() {
    let row = |ring: Option<u32>| {
        let cells = [1, 8, 16, 64].map(|queues| {
            let device = Device { rx_descriptors: ring, ..mlx5(queues) };
            let options = Options::new("eth0");
            let bytes = |locked| {
                let limits = Limits { locked, ..Limits::default() };
                let plan = match ring {
                    Some(_) => device.zero_copy_plan(&options, limits).ok(),
                    None => device.copy_plan(&options, limits).ok(),
                };
                plan.map(|plan| plan.bytes().div_ceil(MIB))
            };
            let least = (1..).find(|mib| bytes(Some(mib * MIB)).is_some()).unwrap();
            format!("{} ({least})", bytes(None).unwrap())
        });
        let mode =
            ring.map_or("Native or generic".into(), |ring| format!("Zero-copy, ring of {ring}"));
        format!("| {mode} | {} |", cells.join(" | "))
    };
    assert_in_manual([None, Some(256), Some(512), Some(1024), Some(2048)].into_iter().map(row));
}

#[test]
fn checksums_are_offloaded_only_where_the_driver_would_finish_them() {
    let on = |driver, offers| Device {
        checksums_anywhere: true,
        ..device(driver, 1500, 4, 512, offers)
    };
    for (device, zero_copy, obstacle) in [
        (on("mlx5_core", "native zero-copy checksum"), true, None),
        (Device { kernel: (6, 10), ..on("mlx5_core", "zero-copy checksum") }, true, Some("6.11")),
        (on("i40e", "native zero-copy"), true, Some("offers no checksums")),
        (on("ice", "native zero-copy checksum"), false, Some("copied frames")),
        (on("virtio_net", "native"), false, Some("on this kernel")),
        (Device { kernel: (6, 18), ..on("virtio_net", "native") }, false, None),
        (device("veth", 1500, 4, 512, "native"), false, Some("is off")),
    ] {
        match (device.offload_obstacle(zero_copy), obstacle) {
            (Some(reason), Some(expected)) => assert!(reason.contains(expected), "{reason}"),
            (reason, expected) => assert_eq!(reason, expected),
        }
    }
}
