//! A loopback TCP proxy that counts traffic and fakes a bad network.
//!
//! It tells a control connection from a workload's by the start-up packet, so the URL needs
//! `sslmode=disable`.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::net::TcpSocket;

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
    socket: Mutex<Option<Socket>>,
}

/// What happens to a connect that is not let through.
#[derive(Clone, Copy, Debug)]
pub enum ConnectFault {
    /// It is accepted, then closed without an answer.
    Drop,
    /// It is accepted and never answered.
    Hang,
    /// It gets the answer of a server that is starting up, which sqlx's pool retries by itself.
    StartingUp,
}

enum Socket {
    Listening(JoinHandle<()>),
    /// Bound but not listening: connects are refused, and nobody else gets the port.
    Refusing(TcpSocket),
}

#[derive(Default)]
struct Shared {
    target: AtomicU16,
    /// Zero while control connections go to `target` like the others.
    control_target: AtomicU16,
    links: Mutex<Vec<Arc<Link>>>,
    workload_faults: Mutex<VecDeque<Option<ConnectFault>>>,
    control_fault: Mutex<Option<ConnectFault>>,
    connects: AtomicUsize,
    workload_connects: AtomicUsize,
    round_trips: AtomicUsize,
    control_round_trips: AtomicUsize,
    connect_delay_us: AtomicU64,
    delay_us: AtomicU64,
    /// Zero is no limit.
    bytes_per_second: AtomicU64,
    dark: AtomicBool,
    listening: AtomicBool,
}

/// One client's connection, and the connection to the server that carries it.
struct Link {
    client: TcpStream,
    server: TcpStream,
    is_control: bool,
    silent: AtomicBool,
    /// Whether the last bytes came from the server, so that the client's next start a round trip.
    replied: AtomicBool,
    ended: AtomicBool,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (port, shared) = (listener.local_addr().unwrap().port(), Arc::new(Shared::default()));
        shared.target.store(target, SeqCst);
        let socket = Mutex::new(Some(shared.listen(listener)));
        Self { port, shared, socket }
    }

    /// Sends new connections elsewhere, as a DNS change does.
    pub fn retarget(&self, target: u16) {
        self.shared.target.store(target, SeqCst);
    }

    /// Sends new control connections to another server, as a load balancer may.
    pub fn retarget_control(&self, target: u16) {
        self.shared.control_target.store(target, SeqCst);
    }

    /// Round trips on workloads' connections.
    pub fn round_trips(&self) -> usize {
        self.shared.round_trips.load(SeqCst)
    }

    /// Round trips on control connections.
    pub fn control_round_trips(&self) -> usize {
        self.shared.control_round_trips.load(SeqCst)
    }

    /// Connects of any kind that were accepted.
    pub fn connects(&self) -> usize {
        self.shared.connects.load(SeqCst)
    }

    /// Like [`connects`](Self::connects), without control connections.
    pub fn workload_connects(&self) -> usize {
        self.shared.workload_connects.load(SeqCst)
    }

    /// Connections of any kind that reach the server now.
    pub fn open_connections(&self) -> usize {
        self.shared.links.lock().unwrap().len()
    }

    pub fn delay_connects(&self, delay: Duration) {
        self.shared.connect_delay_us.store(delay.as_micros() as u64, SeqCst);
    }

    pub fn delay_round_trips(&self, delay: Duration) {
        self.shared.delay_us.store(delay.as_micros() as u64, SeqCst);
    }

    /// Limits each direction of each connection. `None` lifts the limit.
    pub fn limit_bandwidth(&self, bytes_per_second: Option<u64>) {
        self.shared.bytes_per_second.store(bytes_per_second.unwrap_or(0), SeqCst);
    }

    /// The workloads' next `count` connects meet `fault`. This replaces any earlier order.
    pub fn fail_next_connects(&self, count: usize, fault: ConnectFault) {
        self.plan_connects(vec![Some(fault); count]);
    }

    /// Like [`fail_next_connects`](Self::fail_next_connects). A `None` lets that connect through.
    pub fn plan_connects(&self, faults: Vec<Option<ConnectFault>>) {
        *self.shared.workload_faults.lock().unwrap() = faults.into();
    }

    /// Every new control connection meets `fault`, until this is called with `None`.
    pub fn fail_control_connects(&self, fault: Option<ConnectFault>) {
        *self.shared.control_fault.lock().unwrap() = fault;
    }

    /// While refusing, the port is closed, as that of a stopped server is. Open connections stay.
    pub fn set_refusing(&self, refusing: bool) {
        let mut socket = self.socket.lock().unwrap();
        self.close(socket.take());
        let address = (Ipv4Addr::LOCALHOST, self.port).into();
        *socket = Some(if refusing {
            let bound = TcpSocket::new_v4().unwrap();
            bound.set_reuseaddr(true).unwrap();
            retry(|| bound.bind(address));
            Socket::Refusing(bound)
        } else {
            self.shared.listen(retry(|| TcpListener::bind(address)))
        });
    }

    /// The workloads' open connections stop carrying bytes, and neither end is told.
    pub fn silence_workloads(&self) {
        self.each(|link| _ = link.silent.fetch_or(!link.is_control, SeqCst));
    }

    /// Ends the silence of every connection, and delivers what was sent during it.
    pub fn resume(&self) {
        self.each(|link| link.silent.store(false, SeqCst));
    }

    /// Like [`silence_workloads`](Self::silence_workloads), for the open control connections.
    pub fn silence_control(&self) {
        self.each(|link| _ = link.silent.fetch_or(link.is_control, SeqCst));
    }

    /// While dark, every connection, open or new, goes silent for good.
    pub fn set_dark(&self, dark: bool) {
        self.shared.dark.store(dark, SeqCst);
        self.each(|link| _ = link.silent.fetch_or(dark, SeqCst));
    }

    /// Closes both ends of the open connections.
    pub fn cut(&self) {
        self.each(Link::end);
    }

    /// Like [`cut`](Self::cut), for the workloads' connections only.
    pub fn cut_workloads(&self) {
        self.each(|link| _ = (!link.is_control).then(|| link.end()));
    }

    /// Like [`cut`](Self::cut), for control connections only.
    pub fn cut_control(&self) {
        self.each(|link| _ = link.is_control.then(|| link.end()));
    }

    fn each(&self, act: impl Fn(&Link)) {
        self.shared.links.lock().unwrap().iter().for_each(|link| act(link));
    }

    fn close(&self, socket: Option<Socket>) {
        if let Some(Socket::Listening(thread)) = socket {
            self.shared.listening.store(false, SeqCst);
            // Wakes the thread from `accept`.
            let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
            thread.join().unwrap();
        }
    }
}

/// The message with which a server turns a connect away.
pub fn fatal_error(code: &str, message: &str) -> Vec<u8> {
    let fields = format!("SFATAL\0VFATAL\0C{code}\0M{message}\0\0");
    [b"E", &(fields.len() as u32 + 4).to_be_bytes()[..], fields.as_bytes()].concat()
}

/// A child process that another test is starting shares our closed socket until it calls `exec`.
fn retry<T>(bind: impl Fn() -> io::Result<T>) -> T {
    let bound = (0..500).find_map(|_| bind().inspect_err(|_| thread::sleep(POLL)).ok());
    bound.expect("the proxy lost its port")
}

const POLL: Duration = Duration::from_millis(50);

impl Drop for Proxy {
    fn drop(&mut self) {
        let socket = self.socket.get_mut().unwrap().take();
        self.close(socket);
        self.cut();
    }
}

impl Shared {
    fn listen(self: &Arc<Self>, listener: TcpListener) -> Socket {
        self.listening.store(true, SeqCst);
        let shared = self.clone();
        Socket::Listening(thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| shared.listening.load(SeqCst)) {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(client));
            }
        }))
    }

    fn serve(&self, client: TcpStream) -> io::Result<()> {
        self.connects.fetch_add(1, SeqCst);
        let delay = Duration::from_micros(self.connect_delay_us.load(SeqCst));
        let mut startup = [0; 4096];
        let length = client.peek(&mut startup)?;
        let is_control = startup[..length].windows(8).any(|bytes| bytes == b":control");
        let fault = if is_control {
            *self.control_fault.lock().unwrap()
        } else {
            let fault = self.workload_faults.lock().unwrap().pop_front().flatten();
            self.workload_connects.fetch_add(1, SeqCst);
            fault
        };
        match fault {
            // Read first, so that the client sees an orderly close and not a reset.
            Some(ConnectFault::Drop) => return (&client).read(&mut startup).map(drop),
            Some(ConnectFault::Hang) => return io::copy(&mut &client, &mut io::sink()).map(drop),
            Some(ConnectFault::StartingUp) => {
                (&client).read_exact(&mut startup[..length])?;
                let reply = fatal_error("57P03", "the database system is starting up");
                return (&client).write_all(&reply);
            }
            None => thread::sleep(delay),
        }
        let target = match self.control_target.load(SeqCst) {
            port if is_control && port != 0 => port,
            _ => self.target.load(SeqCst),
        };
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link {
            client,
            server,
            is_control,
            silent: self.dark.load(SeqCst).into(),
            replied: true.into(),
            ended: false.into(),
        });
        self.links.lock().unwrap().push(link.clone());
        thread::scope(|scope| {
            scope.spawn(|| self.forward(&link, false));
            self.forward(&link, true);
        });
        self.links.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &link));
        Ok(())
    }

    /// Copies one direction of a link until either end closes.
    fn forward(&self, link: &Link, to_server: bool) {
        let (mut from, mut to) =
            if to_server { (&link.client, &link.server) } else { (&link.server, &link.client) };
        let mut buffer = [0; 16 * 1024];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            while link.silent.load(SeqCst) && !link.ended.load(SeqCst) {
                thread::sleep(POLL);
            }
            if link.replied.swap(!to_server, SeqCst) && to_server {
                let count =
                    if link.is_control { &self.control_round_trips } else { &self.round_trips };
                count.fetch_add(1, SeqCst);
                thread::sleep(Duration::from_micros(self.delay_us.load(SeqCst)));
            }
            let rate = self.bytes_per_second.load(SeqCst);
            if let Some(micros) = (length as u64 * 1_000_000).checked_div(rate) {
                thread::sleep(Duration::from_micros(micros));
            }
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return link.end();
            }
        }
    }
}

impl Link {
    fn end(&self) {
        self.ended.store(true, SeqCst);
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}
