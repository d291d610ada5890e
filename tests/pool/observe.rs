//! Metrics and logs.

use std::{
    io,
    sync::{Arc, Mutex},
};

use metrics_exporter_prometheus::PrometheusBuilder;
use sqlx_bulkhead::Bulkhead;

use crate::support::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn metrics_tell_each_workloads_story() {
    let db = Db::new().await;
    let recorder = PrometheusBuilder::new().build_recorder();
    let config = config(&db.url, "workloads.w = { max_size = 2, max_waiting = 0 }");
    let bulkhead =
        metrics::with_local_recorder(&recorder, || Bulkhead::connect_lazy(config)).unwrap();
    let pool = bulkhead.pool("w").unwrap();
    let (first, _second) = (pool.acquire().await.unwrap(), pool.acquire().await.unwrap());
    assert!(pool.acquire().await.is_err());
    first.close().await.unwrap();
    for line in [
        r#"bulkhead_max_size{workload="w"} 2"#,
        r#"bulkhead_in_use{workload="w"} 1"#,
        r#"bulkhead_idle{workload="w"} 0"#,
        r#"bulkhead_waiting{workload="w"} 0"#,
        r#"bulkhead_saturated_seconds{workload="w"} 0."#,
        r#"bulkhead_rejections_total{workload="w",reason="queue_full"} 1"#,
        r#"bulkhead_connects_total{workload="w",reason="ok"} 2"#,
        r#"bulkhead_closes_total{workload="w",reason="requested"} 1"#,
        r#"bulkhead_wait_seconds_count{workload="w"} 2"#,
        r#"bulkhead_connect_seconds_count{workload="w"} 2"#,
        r#"bulkhead_hold_seconds_count{workload="w"} 1"#,
    ] {
        until(line, async || recorder.handle().render().contains(line)).await;
    }
}

#[tokio::test]
async fn the_log_names_long_holders_and_an_oversized_config_and_is_not_flooded() {
    let db = Db::new().await;
    let log = Log::default();
    let writer = log.clone();
    let _guard = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone()).finish(),
    );
    let said = |text: &str| log.0.lock().unwrap().matches(text).count();

    let toml = "workloads.big.max_size = 1000\nworkloads.w = { max_size = 1, max_waiting = 0, hold_warning = '50ms' }";
    let pool = Bulkhead::connect(config(&db.url, toml)).await.unwrap().pool("w").unwrap();
    assert_eq!(said("allows 597 connections, and up to 1002 are needed"), 1);

    let (line, _held) = (line!(), pool.begin().await.unwrap());
    for _ in 0..20_000 {
        assert!(pool.acquire().await.is_err());
    }
    until("the holder is named", async || said(&format!("by {}:{line} for", file!())) == 1).await;
    until("the refusals are told", async || said("refused callers") > 0).await;
    assert!(said("\n") < 6 && said("workload=\"w\"") >= 2, "{}", log.0.lock().unwrap());
}
