//! The history checker. Clients read, write through the proxy and write in SQL against three instances, while a
//! seeded schedule breaks each part in turn. Every answer is judged against the promises.
//!
//! `SEAWALL_SEED`, `SEAWALL_FAULTS`, `SEAWALL_READS` and `SEAWALL_READERS` choose another or a longer run.

mod clients;
mod faults;
mod judge;
mod origin;
mod world;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use strum::VariantArray;

use self::faults::Fault;
use self::world::World;

const WRITERS: u64 = 4;
const CALM: Duration = Duration::from_secs(2);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
async fn the_promises_hold_under_faults() {
    let (seed, reads) = (setting("SEAWALL_SEED", 1), setting("SEAWALL_READS", 0));
    let faults = setting("SEAWALL_FAULTS", Fault::VARIANTS.len() as u64);
    let readers = setting("SEAWALL_READERS", 24);
    let (world, mut servers) = World::start(seed).await;
    let began = Instant::now();

    let schedule = async {
        let (mut random, mut deck, mut done, mut samples) =
            (fastrand::Rng::with_seed(seed), vec![], 0, vec![]);
        loop {
            // Each round deals every kind of fault once, and is followed by a calm in which all must heal.
            if deck.is_empty() || done >= faults && world.judge.reads() >= reads {
                servers.calm(&world, CALM).await;
                samples.push(servers.resources().await);
                println!(
                    "{:>5} s, {done} faults, {} reads: {:?}",
                    began.elapsed().as_secs(),
                    world.judge.reads(),
                    samples.last().unwrap()
                );
                if done >= faults && world.judge.reads() >= reads {
                    return samples;
                }
                deck = Fault::VARIANTS.to_vec();
                random.shuffle(&mut deck);
            }
            let fault = deck.pop().unwrap();
            world.judge.note(format!("{fault:?} at {:.1} s", began.elapsed().as_secs_f64()));
            fault.inflict(&world, &mut servers, &mut random).await;
            done += 1;
            // Often the next fault comes before the last has healed.
            if random.bool() {
                servers.healed().await;
            }
            tokio::time::sleep(Duration::from_millis(random.u64(..500))).await;
        }
    };
    let random = |n| fastrand::Rng::with_seed(seed * 1_000 + n);
    let samples = tokio::select! {
        samples = schedule => samples,
        _ = join_all((0..readers).map(|n| clients::reader(&world, random(300 + n)))) => unreachable!(),
        _ = join_all((0..WRITERS).map(|n| clients::writer(&world, n, WRITERS, random(100 + n)))) => unreachable!(),
        () = clients::inserter(&world, random(200)) => unreachable!(),
    };
    world.judge.conclude();

    // The first rounds fill the cache. After that, what the instance that is never restarted holds must level off.
    if let (Some(settled), Some(last)) = (samples.get(3), samples.last()) {
        assert!(last.memory_kib < settled.memory_kib * 3 / 2, "memory grew from {settled:?} to {last:?}");
        assert!(
            last.tasks < settled.tasks + 100 && last.descriptors < settled.descriptors + 100,
            "{settled:?} to {last:?}"
        );
    }
    assert!(
        samples.iter().all(|sample| sample.redis_keys < 10_000 && sample.retained_wal < 1 << 30),
        "{samples:?}"
    );
}
