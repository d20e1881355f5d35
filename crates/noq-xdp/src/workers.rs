//! One endpoint on each core, all on one port.

use std::{
    io,
    net::{self, SocketAddr},
    sync::Arc,
    thread::JoinHandle,
};

use noq::{Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use qxdp_quic::{
    Keyring, NetworkStack, ResetKey, Router, Threads, allowed_cores, bind_group, random,
};
use qxdp_udp::Interface;

use crate::{
    connection_ids::{ConnectionIds, Generator, IdRotation},
    reset_key,
    socket::XdpSocket,
};

/// Runs one `noq::Endpoint` for each of an interface's [workers](crate::Builder::workers).
///
/// Each has a pinned thread, a current-thread runtime and its share of the queues. All paths of a
/// connection reach its worker, because its IDs name the worker. If a worker ends, the others take
/// over its queues.
///
/// ```no_run
/// # fn run(config: noq::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = noq_xdp::Interface::builder("eth0").workers(4).open()?;
/// let workers = noq_xdp::Workers::bind(&nic, "[::]:4433".parse()?)?;
/// let threads = workers.spawn(config, |_worker, endpoint| async move {
///     while let Some(incoming) = endpoint.accept().await {
///         tokio::spawn(async move { incoming.await });
///     }
/// })?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Workers {
    nic: Interface,
    /// For each address, one for each worker.
    groups: Vec<Vec<net::UdpSocket>>,
    keyring: Keyring,
    resets: ResetKey,
    stack: NetworkStack,
    config: EndpointConfig,
    cores: Vec<usize>,
}

impl Workers {
    /// Binds the port. This needs no runtime, and is the last step that can need a capability.
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Self::bind_all(nic, &[address])
    }

    /// Binds several addresses, for [`spawn_all`](Self::spawn_all).
    ///
    /// `[::]` leaves IPv4 alone if an IPv4 address in the list has the same port, or under
    /// `net.ipv6.bindv6only`.
    pub fn bind_all(nic: &Interface, addresses: &[SocketAddr]) -> io::Result<Self> {
        if addresses.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "there is no address to bind"));
        }
        let groups = addresses.iter().map(|&address| bind_group(nic, address, addresses));
        Ok(Self {
            nic: nic.clone(),
            groups: groups.collect::<io::Result<_>>()?,
            keyring: Keyring::new(ConnectionIds::random()?.codec),
            resets: ResetKey::new(random()?),
            stack: NetworkStack::current()?,
            config: reset_key::endpoint_config()?,
            cores: allowed_cores()?,
        })
    }

    /// The address and port that were bound, or the first of them.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.groups[0][0].local_addr()
    }

    /// Each address and port that was bound, in order.
    pub fn local_addrs(&self) -> io::Result<Vec<SocketAddr>> {
        self.groups.iter().map(|group| group[0].local_addr()).collect()
    }

    /// Sets the connection IDs, for a load balancer. By default they have a random key.
    pub fn connection_ids(self, ids: ConnectionIds) -> Self {
        self.keyring.start_with(ids.codec);
        self
    }

    /// A handle that changes the connection IDs once the workers run.
    pub fn id_rotation(&self) -> IdRotation {
        IdRotation { keyring: self.keyring.clone() }
    }

    /// Sets the secret behind stateless resets, which is random by default.
    ///
    /// With the same secret and [connection IDs](Self::connection_ids) as before a crash, a server
    /// can tell its old clients at once that their connections are gone. Each endpoint's key also
    /// depends on its address, and on Linux on the network namespace and the boot, so that no
    /// other endpoint can end its connections. Off Linux, give each host its own secret.
    pub fn reset_key(mut self, key: [u8; 64]) -> Self {
        self.resets = ResetKey::new(key);
        self
    }

    /// Sets each endpoint's configuration, apart from its connection ID generator and its
    /// [reset key](Self::reset_key).
    pub fn endpoint_config(mut self, config: EndpointConfig) -> Self {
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

    /// Starts the threads. Each runs `work`, with its number and endpoint, to its end.
    ///
    /// Call it outside any tokio runtime.
    pub fn spawn<F, W>(
        self,
        config: ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<W::Output>>>
    where
        F: Fn(usize, Endpoint) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        if self.groups.len() > 1 {
            let problem = "several addresses are bound: use `spawn_all`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        self.spawn_all(config, move |worker, mut endpoints| work(worker, endpoints.remove(0)))
    }

    /// Like [`spawn`](Self::spawn), but each worker gets an endpoint for each address, in order.
    pub fn spawn_all<F, W>(
        mut self,
        config: ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<W::Output>>>
    where
        F: Fn(usize, Vec<Endpoint>) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let count = self.groups[0].len();
        let threads = Threads::new(count, self.cores.clone())?;
        let mut endpoints = vec![Vec::new(); count];
        for group in std::mem::take(&mut self.groups) {
            for (worker, socket) in group.into_iter().enumerate() {
                let _entered = threads.enter(worker);
                endpoints[worker].push(self.endpoint(worker, socket, config.clone())?);
            }
        }
        threads.spawn(&self.nic, endpoints, work)
    }

    fn endpoint(
        &self,
        worker: usize,
        socket: net::UdpSocket,
        config: ServerConfig,
    ) -> io::Result<Endpoint> {
        let key = self.resets.for_endpoint(&self.stack, socket.local_addr()?, &self.keyring);
        // A NIC picks the queue by address and port, so another path arrives at another worker.
        let mut router = Router::new(&self.keyring);
        let options = self.nic.socket().quic(true).worker(worker);
        let socket = options.steer(move |datagram| router.worker(datagram)).adopt(socket)?;
        let socket = Box::new(XdpSocket::new(socket));

        let ids = qxdp_quic::Generator::new(&self.keyring, worker as u8, random()?);
        let generator = Generator { ids };
        let mut endpoint_config = self.config.clone();
        endpoint_config.cid_generator(Arc::new(move || Box::new(generator.clone())));
        endpoint_config.reset_key(reset_key::signer(key));
        let runtime = Arc::new(TokioRuntime);
        Endpoint::new_with_abstract_socket(endpoint_config, Some(config), socket, runtime)
    }
}
