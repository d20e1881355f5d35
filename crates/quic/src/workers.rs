//! One endpoint on each core, all on one port.

mod affinity;
mod threads;

use std::{
    fmt, io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use qxdp_udp::Interface;

use crate::{
    ConnectionIds, ExpiringIds, Generator, IdRotation, Keyring, Library, QuicSocket, ResetKey,
    Router, handover::SharedPorts, invalid_input, network_stack::NetworkStack, random::random,
};
pub use affinity::check_cores;
use threads::Threads;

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
    nic: Interface,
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
        let group = bind_group(nic, address, &[])?;
        Self::new(nic, vec![group[0].local_addr()?], Ports::Exclusive(vec![group]))
    }

    /// Binds a further address. `[::]` leaves IPv4 alone once an IPv4 address has the same port.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Self::bind), or `InvalidInput` if these workers came from a handover.
    pub fn address(mut self, address: SocketAddr) -> io::Result<Self> {
        let Ports::Exclusive(groups) = &mut self.ports else {
            return Err(invalid_input("give every address to `Handover::workers`"));
        };
        for (group, &earlier) in groups.iter_mut().zip(&self.addresses) {
            // A socket's family cannot be narrowed once it is bound, so it is bound again.
            if leaves_ipv4_to_another(earlier, &[address]) {
                group.clear();
                *group = bind_group(&self.nic, earlier, &[address])?;
            }
        }
        let group = bind_group(&self.nic, address, &self.addresses)?;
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

    /// Starts a thread for each worker. Call this outside any tokio runtime.
    ///
    /// A thread calls `work` with its number and an endpoint, once for each address, and runs those
    /// futures together. When all have ended, it returns their outputs in the order of the addresses.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if this process may not run on one of the [cores](Self::cores), or
    /// if a handover would change the length of the connection IDs. Also fails if a thread, a
    /// runtime or a socket cannot be set up.
    pub fn spawn<F, W>(
        self,
        config: L::ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<Vec<W::Output>>>>
    where
        F: Fn(usize, L::Endpoint) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let threads = Threads::new(self.nic.workers(), self.cores.clone())?;
        let reset_secret = match &self.ports {
            Ports::Exclusive(_) => self.reset_secret.map_or_else(random, Ok)?,
            Ports::Shared(ports) => {
                ports.settle_keys(&self.keyring, self.has_own_ids, self.reset_secret)?
            }
        };
        let reset_key = ResetKey::new(reset_secret);

        let mut endpoints: Vec<Vec<L::Endpoint>> = Vec::new();
        endpoints.resize_with(self.nic.workers(), Vec::new);
        for (port, &address) in self.addresses.iter().enumerate() {
            for (worker, own_endpoints) in endpoints.iter_mut().enumerate() {
                let _runtime = threads.enter(worker);
                let ids = Generator::new(&self.keyring, worker as u8, random()?);
                let key = reset_key.for_endpoint(&self.stack, address, &self.keyring);
                let mut endpoint_config = self.config.clone();
                L::set_keys(&mut endpoint_config, ids.with_lifetime(self.id_lifetime), key);
                let socket = self.socket(port, worker)?;
                own_endpoints.push(L::endpoint(socket, endpoint_config, Some(config.clone()))?);
            }
        }
        threads.spawn(&self.nic, endpoints, work)
    }

    pub(crate) fn new(
        nic: &Interface,
        addresses: Vec<SocketAddr>,
        ports: Ports,
    ) -> io::Result<Self> {
        if addresses.is_empty() {
            return Err(invalid_input("there is no address to bind"));
        }
        Ok(Self {
            nic: nic.clone(),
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

    /// The socket of `worker` for the address with index `port`. Call this in the worker's runtime.
    fn socket(&self, port: usize, worker: usize) -> io::Result<QuicSocket> {
        // A NIC picks the queue by address and port, so a client that migrates arrives at another
        // worker, whose endpoint does not know the connection.
        let mut router = Router::new(&self.keyring);
        let options = self.nic.socket().quic(true).worker(worker);
        let options = options.steer(move |datagram| router.worker(datagram));
        match &self.ports {
            Ports::Exclusive(groups) => {
                Ok(QuicSocket::new(options.adopt(groups[port][worker].try_clone()?)?))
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
    Exclusive(Vec<Vec<UdpSocket>>),
    /// A handover provides the sockets when the process takes over.
    Shared(Arc<SharedPorts>),
}

/// Binds a kernel socket to `address` for each worker. `all` is every address of the workers.
pub(crate) fn bind_group(
    nic: &Interface,
    address: SocketAddr,
    all: &[SocketAddr],
) -> io::Result<Vec<UdpSocket>> {
    let mut options = nic.socket();
    if leaves_ipv4_to_another(address, all) {
        options = options.only_v6(true);
    }
    Ok(options.bind_group(address)?)
}

/// Whether `address` is `[::]`, and an IPv4 address in `all` has the same port.
pub(crate) fn leaves_ipv4_to_another(address: SocketAddr, all: &[SocketAddr]) -> bool {
    let takes_ipv4 = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
    address.is_ipv6() && address.ip().is_unspecified() && all.iter().any(takes_ipv4)
}
