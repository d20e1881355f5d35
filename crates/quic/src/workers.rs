//! One endpoint on each core, all on one port.

mod affinity;
pub(crate) mod sockets;
mod worker;

use std::{
    fmt, io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use qxdp_udp::Interface;
use tokio::runtime::Handle;

use crate::{
    ConnectionIds, ExpiringIds, Generator, IdRotation, Keyring, Library, QuicSocket, ResetKey,
    Router, handover::SharedPorts, invalid_input, network_stack::NetworkStack, random::random,
};
pub use affinity::check_cores;
use sockets::{Binder, adopt_member, adopted_groups, leaves_ipv4_to_another};
pub use worker::Worker;

const MIN_ID_LIFETIME: Duration = Duration::from_millis(100);

/// Runs an endpoint for each address on each of an interface's [workers](qxdp_udp::Builder::workers).
///
/// A worker has a thread, which is pinned on Linux, a current-thread runtime and its share of the
/// queues. A connection stays with its worker when its client's address changes, because its IDs
/// name the worker. If a worker ends, the others take over its queues.
///
/// Each adapter has an alias of this type for its library, with an example.
#[must_use]
pub struct Workers<L: Library> {
    binder: Binder,
    /// The addresses as they were bound, so no port is 0.
    addresses: Vec<SocketAddr>,
    ports: Ports,
    keyring: Keyring,
    /// Whether the caller set the connection IDs. If not, an older process's stay in use.
    has_own_ids: bool,
    id_lifetime: Option<Duration>,
    /// The secret that the caller set. Without one, it is an older process's or else random.
    reset_secret: Option<[u8; 64]>,
    stack: NetworkStack,
    config: L::EndpointConfig,
    cores: Vec<usize>,
}

impl<L: Library> Workers<L> {
    /// Binds a kernel socket to `address` for each worker.
    ///
    /// This needs no runtime, and is the last step that can need a capability. `[::]` takes IPv4
    /// too, unless `net.ipv6.bindv6only` is set.
    ///
    /// # Errors
    ///
    /// An error from binding holds a [`qxdp_udp::Error`].
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Self::bind_first(Binder { nic: nic.clone(), before_bind: None }, address)
    }

    /// Like [`bind`](Self::bind), and calls `before_bind` on each socket to set its options, also
    /// for any further [`address`](Self::address).
    ///
    /// The options are honoured as those of an [adopted](Interface::adopt) socket are.
    ///
    /// # Errors
    ///
    /// Fails as `bind` does, or if `before_bind` fails.
    pub fn bind_with(
        nic: &Interface,
        address: SocketAddr,
        before_bind: impl Fn(&UdpSocket) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let binder = Binder { nic: nic.clone(), before_bind: Some(Arc::new(before_bind)) };
        Self::bind_first(binder, address)
    }

    /// Takes over bound kernel sockets, such as those from systemd, and honours their options.
    ///
    /// Each address has either one socket, which the workers share, or a reuse-port group with a
    /// socket for each worker. The addresses are in the order of their first sockets. This needs no
    /// runtime and no capability.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if there is no socket, if one is not bound, or if an address has
    /// any other number of them.
    pub fn adopt(
        nic: &Interface,
        sockets: impl IntoIterator<Item = UdpSocket>,
    ) -> io::Result<Self> {
        let (addresses, groups) = adopted_groups(sockets, nic.workers())?.into_iter().unzip();
        let binder = Binder { nic: nic.clone(), before_bind: None };
        Self::new(binder, addresses, Ports::Adopted(groups))
    }

    /// Binds a further address. `[::]` leaves IPv4 alone once an IPv4 address has the same port.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Self::bind), or `InvalidInput` if these workers came from
    /// [`adopt`](Self::adopt) or from a handover.
    pub fn address(mut self, address: SocketAddr) -> io::Result<Self> {
        let Ports::Bound(groups) = &mut self.ports else {
            return Err(invalid_input(
                "give every address at once, to `Workers::adopt` or `Handover::workers`",
            ));
        };
        for (group, &earlier) in groups.iter_mut().zip(&self.addresses) {
            // A socket's family cannot be narrowed once it is bound, so it is bound again.
            if leaves_ipv4_to_another(earlier, &[address]) {
                group.clear();
                *group = self.binder.bind_group(earlier, &[address])?;
            }
        }
        let group = self.binder.bind_group(address, &self.addresses)?;
        self.addresses.push(group[0].local_addr()?);
        groups.push(group);
        Ok(self)
    }

    /// Each address and port that was bound, in order.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Sets the connection IDs, for a load balancer. By default they have a random key.
    pub fn connection_ids(mut self, ids: ConnectionIds) -> Self {
        self.has_own_ids = true;
        self.keyring.start_with(ids);
        self
    }

    /// A handle that changes the connection IDs once the workers run.
    pub fn id_rotation(&self) -> IdRotation {
        IdRotation::new(&self.keyring)
    }

    /// Has each connection replace its IDs at this interval, of at least 100 ms. By default it
    /// keeps them.
    ///
    /// Open connections then follow a [rotation](IdRotation::rotate), so that a load balancer can
    /// forget the old key.
    pub fn id_lifetime(mut self, lifetime: Duration) -> Self
    where
        L: ExpiringIds,
    {
        self.id_lifetime = Some(lifetime.max(MIN_ID_LIFETIME));
        self
    }

    /// Sets the secret behind stateless resets, which is random by default.
    ///
    /// With the same secret and [connection IDs](Self::connection_ids) as before a crash, a server
    /// can tell its old clients at once that their connections are gone. Each endpoint's key also
    /// depends on its address, and on Linux on the network namespace and the boot, so that no
    /// other endpoint can end its connections. Off Linux, give each host its own secret.
    pub fn reset_key(mut self, key: [u8; 64]) -> Self {
        self.reset_secret = Some(key);
        self
    }

    /// Sets each endpoint's configuration, apart from its connection ID generator and its
    /// [reset key](Self::reset_key).
    pub fn endpoint_config(mut self, config: L::EndpointConfig) -> Self {
        self.config = config;
        self
    }

    /// Deals the workers to these cores in turn. With none, they are not pinned.
    ///
    /// The default is the cores that this thread may run on.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = cores.into_iter().collect();
        self
    }

    /// Starts a thread for each worker, all with the same `work`.
    ///
    /// A thread calls `work` with its number and an endpoint, once for each address, and runs those
    /// futures together. When all have ended, it returns their outputs in the order of the addresses.
    ///
    /// # Errors
    ///
    /// Fails as [`build`](Self::build) does, or if a thread cannot be started.
    pub fn spawn<F, W>(
        self,
        config: L::ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<Vec<W::Output>>>>
    where
        F: Fn(usize, L::Endpoint) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let work = Arc::new(work);
        let spawn = |worker: Worker<L::Endpoint>| worker.spawn_on_each(work.clone());
        self.build(config)?.into_iter().map(spawn).collect()
    }

    /// Makes each worker's runtime and endpoints, and leaves it to the caller to start the threads.
    ///
    /// The caller can then keep clones of the endpoints, and give each [`Worker`] state of its own.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if this process may not run on one of the [cores](Self::cores), or
    /// if a handover would change the length of the connection IDs. Also fails if a runtime or a
    /// socket cannot be set up.
    pub fn build(self, config: L::ServerConfig) -> io::Result<Vec<Worker<L::Endpoint>>> {
        check_cores(&self.cores)?;
        let nic = &self.binder.nic;
        let mut cores = self.cores.iter().copied().cycle();
        let mut workers = Vec::new();
        for index in 0..nic.workers() {
            workers.push(Worker::new(nic, index, cores.next())?);
        }
        let runtimes: Vec<_> = workers.iter().map(Worker::runtime).collect();
        for (worker, endpoints) in workers.iter_mut().zip(self.endpoints_on(&runtimes, &config)?) {
            worker.endpoints = endpoints;
        }
        Ok(workers)
    }

    /// Makes the endpoints on the current tokio runtime, and starts no thread.
    ///
    /// The first worker's endpoints come first, in the order of the addresses.
    ///
    /// # Errors
    ///
    /// Fails outside a tokio runtime, and otherwise as [`build`](Self::build) does.
    pub fn endpoints(self, config: L::ServerConfig) -> io::Result<Vec<L::Endpoint>> {
        let runtime = Handle::try_current().map_err(|_| qxdp_udp::Error::NoRuntime)?;
        let runtimes = vec![runtime; self.binder.nic.workers()];
        Ok(self.endpoints_on(&runtimes, &config)?.into_iter().flatten().collect())
    }

    pub(crate) fn new(
        binder: Binder,
        addresses: Vec<SocketAddr>,
        ports: Ports,
    ) -> io::Result<Self> {
        if addresses.is_empty() {
            return Err(invalid_input("there is no address to bind"));
        }
        Ok(Self {
            binder,
            addresses,
            ports,
            keyring: Keyring::new(ConnectionIds::random()?),
            has_own_ids: false,
            id_lifetime: None,
            reset_secret: None,
            stack: NetworkStack::current()?,
            config: L::endpoint_config(ResetKey::random()?),
            cores: affinity::allowed_cores()?,
        })
    }

    fn bind_first(binder: Binder, address: SocketAddr) -> io::Result<Self> {
        let group = binder.bind_group(address, &[])?;
        Self::new(binder, vec![group[0].local_addr()?], Ports::Bound(vec![group]))
    }

    /// Makes each worker's endpoints on its runtime, in the order of the addresses.
    fn endpoints_on(
        &self,
        runtimes: &[Handle],
        config: &L::ServerConfig,
    ) -> io::Result<Vec<Vec<L::Endpoint>>> {
        let reset_secret = match &self.ports {
            Ports::Bound(_) | Ports::Adopted(_) => self.reset_secret.map_or_else(random, Ok)?,
            Ports::Shared(ports) => {
                ports.settle_keys(&self.keyring, self.has_own_ids, self.reset_secret)?
            }
        };
        let reset_key = ResetKey::new(reset_secret);

        let mut endpoints = Vec::new();
        for (worker, runtime) in runtimes.iter().enumerate() {
            let _runtime = runtime.enter();
            let mut own_endpoints = Vec::new();
            for (port, &address) in self.addresses.iter().enumerate() {
                let ids = Generator::new(&self.keyring, worker as u8, random()?);
                let key = reset_key.for_endpoint(&self.stack, address, &self.keyring);
                let mut endpoint_config = self.config.clone();
                L::set_keys(&mut endpoint_config, ids.with_lifetime(self.id_lifetime), key);
                let socket = self.socket(port, worker)?;
                own_endpoints.push(L::endpoint(socket, endpoint_config, Some(config.clone()))?);
            }
            endpoints.push(own_endpoints);
        }
        Ok(endpoints)
    }

    /// The socket of `worker` for the address with index `port`. Call this in the worker's runtime.
    fn socket(&self, port: usize, worker: usize) -> io::Result<QuicSocket> {
        // A NIC picks the queue by address and port, so a client that migrates arrives at another
        // worker, whose endpoint does not know the connection.
        let mut router = Router::new(&self.keyring);
        let options = self.binder.options().quic(true).worker(worker);
        let options = options.steer(move |datagram| router.worker(datagram));
        match &self.ports {
            Ports::Bound(groups) => {
                Ok(QuicSocket::new(adopt_member(options, &groups[port], worker)?))
            }
            // Whoever made the sockets may give them to another process after this one.
            Ports::Adopted(groups) => {
                Ok(QuicSocket::new(adopt_member(options.shared(true), &groups[port], worker)?))
            }
            Ports::Shared(ports) => Ok(ports.socket(port, worker, options, &self.keyring)),
        }
    }
}

impl<L: Library> fmt::Debug for Workers<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers")
            .field("addresses", &self.addresses)
            .field("keyring", &self.keyring)
            .field("cores", &self.cores)
            .finish_non_exhaustive()
    }
}

/// Where the endpoints' kernel sockets come from.
pub(crate) enum Ports {
    /// For each address, a socket for each worker.
    Bound(Vec<Vec<UdpSocket>>),
    /// The same, made by the caller.
    Adopted(Vec<Vec<UdpSocket>>),
    /// A handover provides the sockets when the process takes over.
    Shared(Arc<SharedPorts>),
}
