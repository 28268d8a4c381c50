use fastrand::Rng;
use proptest::prelude::*;
use stis_schedule::jobs::{self, JobPriority};
use stis_schedule::journal::{self, Delivery, Journal};
use stis_schedule::simulation::Set;
use stis_schedule::{
    Backlog, Buckets, ChannelModel, DispatchOrder, Dispatcher, Interest, Item, Level, Levels, PriorityClass, Rank, Rule,
};

const SECOND: i64 = 1_000_000;
const HOUR: i64 = 3600 * SECOND;

fn delivery(second: f64, level: u8, bytes: u32) -> Delivery {
    let (sent_at, seconds) = ((second * 1e6) as i64, bytes as f32 / 1000.0);
    Delivery { sent_at, level: level.into(), bytes, piece_bytes: 1000, seconds, waited: 0.0 }
}

fn traffic(seed: u64) -> Vec<Delivery> {
    let mut random = Rng::with_seed(seed);
    (0..120).map(|second| delivery(f64::from(second), random.u8(1..=5), 1 << random.u32(5..14))).collect()
}

#[test]
fn levels_follow_frequency_and_recency() {
    let accesses = [("hot", 90.0, 0), ("HOT", 10.0, 0), ("warm", 10.0, 0), ("cool", 1.0, 0), ("past", 100.0, 48)];
    let interest = |(class, accesses, hours): (&str, f64, i64)| {
        (PriorityClass::of_class(class), Interest { accesses, last_at: -hours * HOUR })
    };
    let levels = |now| {
        let levels = Levels::new(accesses.into_iter().map(interest), now);
        ["hot", "warm", "cool", "past", "unknown"].map(|class| levels.of(PriorityClass::of_class(class)).number())
    };
    assert_eq!(levels(0), [3, 4, 5, 5, 5]);
    assert_eq!(levels(1000 * HOUR), [5; 5]);
}

#[test]
fn an_alarm_waits_for_one_piece_and_no_more() {
    let items = [delivery(0.0, 2, 50_000), delivery(10.5, 1, 100)];
    let progress = Set { items: &items, max_wait: 0 }.under(&DispatchOrder::default());
    assert!((progress[1].waited - 0.5).abs() < 1e-3 && (progress[0].waited - 0.1).abs() < 1e-3);
}

#[test]
fn ageing_ends_a_wait_that_a_flood_would_make_endless() {
    let mut items = vec![delivery(0.0, 5, 3000)];
    items.extend((0..2000).map(|number| delivery(f64::from(number) * 0.25, 2, 500)));
    let wait = |max_wait| Set { items: &items, max_wait }.under(&DispatchOrder::default())[0].waited;
    assert!(wait(HOUR) > 999.0);
    assert!((20.0..23.0).contains(&wait(20 * SECOND)));
}

#[test]
fn the_workers_jobs_go_by_level_and_then_by_age() {
    use JobPriority::*;
    let mut waiting: Vec<_> = (0..).zip([OtherTraining, Tuning, Request, IndexTraining, Tuning, Revert]).collect();
    let take = || {
        let number = jobs::next(waiting.iter().copied())?;
        waiting.retain(|it| it.0 != number);
        Some(number)
    };
    assert_eq!(std::iter::from_fn(take).collect::<Vec<_>>(), [5, 2, 1, 4, 3, 0]);
    assert!(
        JobPriority::Revert.displaces(JobPriority::Tuning)
            && JobPriority::IndexTraining.displaces(JobPriority::OtherTraining)
    );
    assert!(!JobPriority::Request.displaces(JobPriority::Tuning));
}

#[test]
fn the_journal_keeps_the_newest() {
    let words: Vec<_> = (0..journal::WORDS).map(|_| Default::default()).collect();
    let (journal, items) = (Journal::over(&words), traffic(1));
    items.iter().cycle().take(1200 * items.len()).for_each(|&item| journal.write((5, 7), item));
    assert_eq!(journal.read().count(), 1 << 17);
    assert!(journal.read().take(items.len()).eq(items.iter().rev().map(|&item| ((5, 7), item))));
}

#[test]
fn version_1_of_a_model_and_of_the_buckets_opens() {
    let model = ChannelModel::from_bytes(include_bytes!("version-1.model")).expect("it opens");
    assert_eq!(model.order.name(), "learned");
    assert!(
        ChannelModel::from_bytes(&ChannelModel { order: DispatchOrder::Learned(vec![1.0]), ..model }.to_bytes())
            .is_err()
    );
    let buckets =
        [(PriorityClass::ALARMS, 0), (PriorityClass::REQUESTED, 257), (PriorityClass::of_class("tracks"), 256 << 20)];
    assert_eq!(buckets.map(|(priority_class, bytes)| priority_class.bucket_for(bytes).0), [256, 769, 156_450_304_592]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn merging_priority_classes_gives_the_order_of_ranking_every_item(seed: u64, rule in 0..3_usize, max_wait in 1..200_i64) {
        let (items, order) = (traffic(seed), DispatchOrder::Fixed(Rule::ALL[rule]));
        let set = Set { items: &items, max_wait: max_wait * SECOND };
        let one_by_one = set.ranked(|number, bucket, _| order.rank(items[number].level, bucket));
        prop_assert!(set.under(&order).iter().zip(&one_by_one).all(|(a, b)| a.waited == b.waited && a.bytes_left == 0));
    }

    #[test]
    fn an_old_scan_hands_out_all_that_is_left_once_and_in_order(seed: u64) {
        let mut random = Rng::with_seed(seed);
        let mut backlog = Backlog::default();
        let mut dispatcher = Dispatcher::default();
        let priority_classes = [PriorityClass::ALARMS, PriorityClass::REQUESTED, PriorityClass::of_class("a"), PriorityClass::of_class("b")];
        let mut items: Vec<_> =
            (1..200).map(|id| Item { id, bucket: priority_classes[random.usize(..4)].bucket_for(random.u32(..5000)), sent_at: 0 }).collect();
        let rank = |item: Item| DispatchOrder::default().rank(item.bucket.priority_class().fixed_level().unwrap_or(Level::LOWEST), item.bucket);
        items.iter().for_each(|&item| backlog.add(item));
        dispatcher.scan_heads(&mut backlog, &rank);
        dispatcher.look_for_alarms(&mut backlog, &rank);
        items.retain(|&item| random.bool() || !backlog.take(item));
        items.sort_by(|&a, &b| Rank::partial_cmp(&rank(a), &rank(b)).expect("numbers"));
        prop_assert_eq!(std::iter::from_fn(|| dispatcher.take(&mut backlog, &rank, 0)).collect::<Vec<_>>(), items);
    }
}
