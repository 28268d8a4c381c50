use burn::backend::Autodiff;
use burn::prelude::Backend;
use stis_neural::Cpu;
use stis_neural::ddpg::{Agent, Policy, Sizes, Transition};

const SIZES: Sizes = Sizes { state: 2, action: 1, hidden: 32 };

/// The first step's action earns nothing itself: it becomes the second step's state, which is rewarded for being near
/// the first's negative. So the right action can only be learned through the target networks.
#[test]
fn it_learns_from_a_delayed_reward() {
    Cpu::seed(&Default::default(), 1);
    let (mut random, untrained) = (fastrand::Rng::with_seed(1), SIZES.untrained());
    let mut agent = Agent::<Autodiff<Cpu>>::new(SIZES, &untrained, 1.0, 1000, &Default::default()).expect("it fits");
    assert!(agent.learn(64, &mut random).is_none());
    let episode = |_| {
        let [start, action, idle] = [(); 3].map(|()| random.f32() * 2.0 - 1.0);
        let middle = vec![1.0, start / 2.0 + action];
        let first =
            Transition { state: vec![0.0, start], action: vec![action], reward: 0.0, next: Some(middle.clone()) };
        [first, Transition { reward: -middle[1].abs(), state: middle, action: vec![idle], next: None }]
    };
    agent.remember(&(0..600).flat_map(episode).collect::<Vec<_>>());
    (0..1500).for_each(|_| drop(agent.learn(64, &mut random)));

    let policy = Policy::new(SIZES, &agent.save()).expect("it fits");
    for start in [-0.9, 0.0, 0.9] {
        assert!((policy.act(&[0.0, start])[0] + start / 2.0).abs() < 0.15, "{start}: {:?}", policy.act(&[0.0, start]));
    }
    assert!(Policy::new(Sizes { hidden: 31, ..SIZES }, &untrained).is_none());
}
