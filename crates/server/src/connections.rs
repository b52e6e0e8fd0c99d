//! Accepts connections, and closes those that would hold a descriptor or a response for ever.

use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutStream;

/// Accepting fails while the process is out of descriptors.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// Serves until `stop`, and then until the requests in progress have ended.
///
/// `timeout` is for a request's headers, counted from the last response, and for a client that does not read.
pub(crate) async fn serve(listener: TcpListener, routes: Router, timeout: Duration, stop: impl Future<Output = ()>) {
    let (connections, mut http) = (GracefulShutdown::new(), http1::Builder::new());
    http.timer(TokioTimer::new()).header_read_timeout(timeout);
    let accepting = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY_AFTER).await;
                continue;
            };
            // Each token is a small write, which must not wait for the last one's acknowledgement.
            drop(stream.set_nodelay(true));
            let mut stream = TimeoutStream::new(stream);
            stream.set_write_timeout(Some(timeout));
            let connection =
                http.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(routes.clone()));
            tokio::spawn(connections.watch(connection));
        }
    };
    tokio::select! { () = accepting => {}, () = stop => {} }
    drop(listener);
    connections.shutdown().await;
}
