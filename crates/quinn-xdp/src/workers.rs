//! One endpoint on each core, all on one port.

use std::{
    fmt, io,
    net::{self, SocketAddr},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use qxdp_quic::{
    Keyring, NetworkStack, ResetKey, Router, Threads, allowed_cores, bind_group, random,
};
use qxdp_udp::Interface;
use tokio::runtime::Handle;

use crate::{ConnectionIds, IdRotation, XdpSocket, reset_key};

/// Runs one `quinn::Endpoint` for each of an interface's [workers](crate::Builder::workers).
///
/// Each has a thread, which is pinned on Linux, a current-thread runtime and its share of the queues. A connection
/// stays with its worker when its client's address changes, because its IDs name the worker. If a
/// worker ends, the others take over its queues.
///
/// ```no_run
/// # fn run(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::builder("eth0").workers(4).open()?;
/// let workers = quinn_xdp::Workers::bind(&nic, "[::]:4433".parse()?)?;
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
    /// As they were bound.
    addresses: Vec<SocketAddr>,
    sockets: Sockets,
    ids: IdRotation,
    id_lifetime: Option<Duration>,
    config: EndpointConfig,
    cores: Vec<usize>,
    chosen: ChosenKeys,
    stack: NetworkStack,
}

/// Where the endpoints' kernel sockets come from.
#[derive(Debug)]
pub(crate) enum Sockets {
    /// For each address, one for each worker.
    Bound(Vec<Vec<net::UdpSocket>>),
    #[cfg_attr(any(not(target_os = "linux"), quinn_xdp_kernel_only), allow(dead_code))]
    Shared(Box<dyn Sharing>),
}

/// Makes a kernel socket into that of one worker's endpoint, from any thread.
pub(crate) type Adopt = Box<dyn FnOnce(net::UdpSocket) -> io::Result<XdpSocket> + Send>;

/// What the caller has set. The rest may come from an older process.
#[derive(Default)]
pub(crate) struct ChosenKeys {
    pub(crate) connection_ids: bool,
    pub(crate) resets: Option<[u8; 64]>,
}

impl fmt::Debug for ChosenKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ChosenKeys")
    }
}

/// Lets the workers share their ports with other processes.
pub(crate) trait Sharing: fmt::Debug + Send + Sync {
    /// Settles the keys before any endpoint is made, and returns the one for stateless resets.
    fn agree_on_keys(&self, keyring: &Keyring, chosen: &ChosenKeys) -> io::Result<[u8; 64]>;

    /// Makes an endpoint's socket, which gets its kernel socket later. `port` is the index of its address.
    fn share(
        &self,
        port: usize,
        worker: u8,
        adopt: Adopt,
        router: Router,
    ) -> Arc<dyn AsyncUdpSocket>;
}

impl Workers {
    /// Binds the port. This needs no runtime, and is the last step that can need a capability.
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Self::bind_all(nic, &[address])
    }

    /// Binds several addresses, for [`spawn_all`](Self::spawn_all).
    ///
    /// `[::]` leaves IPv4 alone if an IPv4 address in the list has the same port.
    pub fn bind_all(nic: &Interface, addresses: &[SocketAddr]) -> io::Result<Self> {
        let groups = addresses.iter().map(|&address| bind_group(nic, address, addresses));
        let groups = groups.collect::<io::Result<Vec<_>>>()?;
        let bound = groups.iter().map(|group| group[0].local_addr()).collect::<io::Result<_>>()?;
        Self::on(nic, bound, Sockets::Bound(groups))
    }

    pub(crate) fn on(
        nic: &Interface,
        addresses: Vec<SocketAddr>,
        sockets: Sockets,
    ) -> io::Result<Self> {
        if addresses.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "there is no address to bind"));
        }
        Ok(Self {
            nic: nic.clone(),
            addresses,
            sockets,
            ids: IdRotation::new(ConnectionIds::random()?),
            id_lifetime: None,
            config: reset_key::endpoint_config()?,
            cores: allowed_cores()?,
            chosen: ChosenKeys::default(),
            stack: NetworkStack::current()?,
        })
    }

    /// The address and port that were bound, or the first of them.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.addresses[0])
    }

    /// Each address and port that was bound, in order.
    pub fn local_addrs(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(self.addresses.clone())
    }

    /// Sets the connection IDs, for a load balancer. By default they have a random key.
    pub fn connection_ids(mut self, ids: ConnectionIds) -> Self {
        self.chosen.connection_ids = true;
        self.ids.start_with(ids);
        self
    }

    /// A handle that changes the connection IDs once the workers run.
    pub fn id_rotation(&self) -> IdRotation {
        self.ids.clone()
    }

    /// Has each connection replace its IDs at this interval, of at least 100 ms. By default it
    /// keeps them.
    ///
    /// Open connections then follow a [rotation](IdRotation::rotate), so that a load balancer can
    /// forget the old key.
    pub fn id_lifetime(mut self, lifetime: Duration) -> Self {
        self.id_lifetime = Some(lifetime.max(Duration::from_millis(100)));
        self
    }

    /// Sets the secret behind stateless resets, which is random by default.
    ///
    /// With the same secret and [connection IDs](Self::connection_ids) as before a crash, a server
    /// can tell its old clients at once that their connections are gone. Each endpoint's key also
    /// depends on its address, and on Linux on the network namespace and the boot, so that no
    /// other endpoint can end its connections. Off Linux, give each host its own secret.
    pub fn reset_key(mut self, key: [u8; 64]) -> Self {
        self.chosen.resets = Some(key);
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
        if self.addresses.len() > 1 {
            let problem = "several addresses are bound: use `spawn_all`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        self.spawn_all(config, move |worker, mut endpoints| work(worker, endpoints.remove(0)))
    }

    /// Like [`spawn`](Self::spawn), but each worker gets an endpoint for each address, in order.
    pub fn spawn_all<F, W>(
        self,
        config: ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<W::Output>>>
    where
        F: Fn(usize, Vec<Endpoint>) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let count = self.nic.workers();
        let threads = Threads::new(count, self.cores.clone())?;
        let resets = ResetKey::new(match &self.sockets {
            Sockets::Bound(_) => self.chosen.resets.map_or_else(random, Ok)?,
            Sockets::Shared(sharing) => sharing.agree_on_keys(self.ids.keyring(), &self.chosen)?,
        });
        let mut endpoints = vec![Vec::new(); count];
        for (port, &address) in self.addresses.iter().enumerate() {
            for (worker, own) in endpoints.iter_mut().enumerate() {
                let _entered = threads.enter(worker);
                let socket = self.socket(port, worker)?;
                let generator = self.ids.generator(worker as u8, self.id_lifetime)?;
                let key = resets.for_endpoint(&self.stack, address, self.ids.keyring());
                let mut endpoint_config = self.config.clone();
                endpoint_config.cid_generator(move || Box::new(generator.clone()));
                endpoint_config.reset_key(reset_key::signer(key));
                own.push(Endpoint::new_with_abstract_socket(
                    endpoint_config,
                    Some(config.clone()),
                    socket,
                    Arc::new(TokioRuntime),
                )?);
            }
        }
        threads.spawn(&self.nic, endpoints, work)
    }

    /// The socket of one endpoint. Call this in its worker's runtime.
    fn socket(&self, port: usize, worker: usize) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        // A NIC picks the queue by address and port, so a client that migrates arrives at another
        // worker, whose endpoint does not know the connection.
        let mut router = self.ids.router();
        let options = self.nic.socket().quic(true).worker(worker);
        let options = options.steer(move |datagram| router.worker(datagram));
        match &self.sockets {
            Sockets::Bound(groups) => {
                Ok(Arc::new(XdpSocket::new(options.adopt(groups[port][worker].try_clone()?)?)))
            }
            Sockets::Shared(sharing) => {
                let runtime = Handle::current();
                let adopt = Box::new(move |socket| {
                    let _entered = runtime.enter();
                    // The next process is offered this socket, and may hold it after we end.
                    Ok(XdpSocket::new(options.shared(true).adopt(socket)?))
                });
                Ok(sharing.share(port, worker as u8, adopt, self.ids.router()))
            }
        }
    }
}
