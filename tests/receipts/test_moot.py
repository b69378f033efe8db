"""A gate that can show nothing in a setting is neither required nor counted there."""

UNMEASURED = {"verdict": "not_measured", "reason": "it shows nothing"}


def test_subgroups_is_not_required_at_a_prime_world(project):
    for world in (3, 4):
        project.measure(world, change={"subgroups": UNMEASURED})
    said = project.verify("world = 3")
    assert (said.code, "subgroups does not apply at world 3" in said.text) == (0, True)
    assert project.verify("world = 4").code == 3


def test_a_pass_there_does_not_count_and_a_failure_does(project):
    project.measure(3)
    said = project.verify('world = 3\ngates = ["delivery", "subgroups"]')
    assert (said.code, "subgroups cannot pass at world 3" in said.text) == (3, True)
    project.measure(3, change={"subgroups": {"verdict": "failed", "reason": "the wrong ranks"}})
    assert project.verify("world = 3").code == 1


def test_large_offsets_is_required_where_the_limits_allow_them(project):
    for world in (2, 16):
        setting, subject = {"device": "cuda", "topology": "gpu-per-rank"}, {"limits": {"max_tokens": 256}}
        project.measure(world, setting=setting, subject=subject, change={"large-offsets": UNMEASURED})
    assert [project.verify(f'device = "cuda"\nworld = {world}').code for world in (2, 16)] == [0, 3]
