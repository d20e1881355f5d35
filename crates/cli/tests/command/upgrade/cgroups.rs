//! Handovers into another cgroup, as between two instances of the systemd unit.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use qxdp_lab::{Cgroup, Hook, Host, Lab, Process, eventually};
use socket2::{Domain, Socket, Type};

use super::{PAUSE, load::Load};
use crate::site::Site;

/// The kernel orders the sockets of a port differently in each family, and by wildcard or not.
const ADDRESSES: [&str; 3] = ["[::]", "0.0.0.0", "127.0.0.1"];
const TCP_PORTS: [u16; 3] = [4433, 8080, 9100];

struct Service {
    site: Site,
    host: Host,
    address: &'static str,
}

impl Service {
    fn new(address: &'static str) -> Self {
        Self { site: Site::new(), host: Host::new().unwrap(), address }
    }

    fn start(&self, cgroup: &Cgroup) -> Process {
        let address = self.address;
        let line = format!(
            "qxdp serve www --synthetic --handover socket --workers 2 --max-rate 40mbit --tcp \
             --listen {address}:4433 --redirect {address}:8080 --metrics {address}:9100"
        );
        let mut command = self.site.command(Some(&self.host), &line);
        let mut server = Process::spawn(cgroup.confine(&mut command));
        server.wait_for("listening on");
        server
    }

    /// A download that keeps the present process from exiting.
    fn download(&self, name: &str) -> Process {
        let line = format!("qxdp get -k 127.0.0.1:4433/synthetic/1G -o {name}");
        let client = Process::spawn(&mut self.site.command(Some(&self.host), &line));
        let part = self.site.path(&format!("{name}.qxdp-part"));
        eventually("the download runs", || part.metadata().is_ok_and(|part| part.len() > 0));
        client
    }

    /// Each request has another source port, so together they would reach every socket of a group.
    fn assert_serves(&self) {
        for _ in 0..8 {
            for line in [
                "qxdp get -k 127.0.0.1:4433/synthetic/9 -o copy",
                "curl -sfk --noproxy * -m 10 https://127.0.0.1:4433/synthetic/9 -o copy",
                "curl -sf --noproxy * -m 10 http://127.0.0.1:8080/ -o copy",
                "curl -sf --noproxy * -m 10 http://127.0.0.1:9100/ -o copy",
            ] {
                self.site.run(Some(&self.host), line).success();
            }
        }
    }

    fn assert_unreachable(&self) {
        for _ in 0..4 {
            let line = "qxdp get -k 127.0.0.1:4433/synthetic/9 --connect-timeout 0.2";
            assert_eq!(self.site.run(Some(&self.host), line).code, Some(28));
            for port in TCP_PORTS {
                let address = SocketAddr::from(([127, 0, 0, 1], port));
                let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(50));
                assert!(self.host.within(connect).is_err(), "port {port} answers");
            }
        }
    }

    fn assert_no_stranger_can_bind(&self) {
        let socket = self.host.within(|| Socket::new(Domain::IPV4, Type::DGRAM, None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        assert!(socket.bind(&SocketAddr::from(([127, 0, 0, 1], 4433)).into()).is_err());
    }
}

#[test]
#[ignore = "needs root"]
fn only_the_cgroup_of_the_newest_process_judges_new_clients() {
    for address in ADDRESSES {
        let cgroups = [(); 3].map(|()| Cgroup::create());
        let service = Service::new(address);
        let mut first = service.start(&cgroups[0]);
        let download = service.download("first");
        let second = service.start(&cgroups[1]);
        let _third = service.start(&cgroups[2]);

        let _old_bans = [0, 1].map(|index| cgroups[index].drop_packets(Hook::Ingress, 0));
        service.assert_serves();
        let new_ban = cgroups[2].drop_packets(Hook::Ingress, 0);
        service.assert_unreachable();
        drop(new_ban);
        service.assert_no_stranger_can_bind();
        assert!(first.is_running());

        drop((download, first, second));
        eventually("only the newest process's sockets are left", || {
            let count = |kind: &str| service.host.run(&format!("ss -Hln {kind}")).lines().count();
            count("--udp") == 2 && count("--tcp") == TCP_PORTS.len()
        });
        service.assert_serves();
    }
}

#[test]
#[ignore = "needs root"]
fn an_old_process_serves_again_in_its_own_cgroup_and_can_hand_over_again() {
    for address in ADDRESSES {
        let cgroups = [(); 3].map(|()| Cgroup::create());
        let service = Service::new(address);
        let _first = service.start(&cgroups[0]);
        let _first_download = service.download("first");
        let _first_ban = cgroups[0].drop_packets(Hook::Ingress, 0);
        let mut second = service.start(&cgroups[1]);
        let _second_download = service.download("second");

        let third = service.start(&cgroups[2]);
        drop(third);
        second.wait_for("this one serves again");
        service.assert_serves();
        service.assert_no_stranger_can_bind();

        let _fourth = service.start(&cgroups[2]);
        let _second_ban = cgroups[1].drop_packets(Hook::Ingress, 0);
        service.assert_serves();
    }
}

#[test]
#[ignore = "needs root"]
fn no_request_through_the_kernel_fails_while_the_sockets_are_replaced() {
    let cgroups = [(); 2].map(|()| Cgroup::create());
    let lab = Lab::pair();
    let site = Site::new();
    let service = Service { site, host: lab.server.clone(), address: "[::]" };
    let mut servers = vec![service.start(&cgroups[0])];
    let load = Load::start(&service.site, &lab.client, PAUSE);
    for round in 1..=10 {
        servers.push(service.start(&cgroups[round % 2]));
        load.assert_served();
    }
    load.finish();

    // A second load keeps no old process running, so their listeners are closed under it.
    let load = Load::start(&service.site, &lab.client, PAUSE);
    eventually("the old listeners are closed", || {
        lab.server.run("ss -Hln --tcp").lines().count() == TCP_PORTS.len()
    });
    load.assert_served();
    load.finish();
}
