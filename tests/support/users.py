"""Real other users, for tests that run as root."""

import grp
import json
import shutil

from tests.support.build import build
from tests.support.jobs import Job

OWNER, OTHER, OUTSIDER = 61001, 61002, 61003
GROUP = "users"  # stands in for attachd, which tests do not create
CONFIG = f'[access]\ngroup = "{GROUP}"\n'


class User(Job):
    def __init__(self, daemon, uid, *prefix, member=True):
        daemon.folder.chmod(0o755)
        ids = ",".join(map(str, [uid, uid, *[grp.getgrnam(GROUP).gr_gid] * member]))
        super().__init__(*prefix, *Job.python_command("client_as.py"), ids, daemon.socket)

    def evaluate(self, expression):
        return json.loads(self.ask(expression))

    def call(self, method, *arguments, **options):
        return self.evaluate(f"call({method!r}, *{arguments!r}, **{options!r})")


def public_program(daemon, name="obedient"):
    daemon.folder.chmod(0o755)
    path = daemon.folder / name
    return path if path.exists() else shutil.copy(build("obedient"), path)


def job_of(daemon, uid, *prefix, program=None):
    return Job(*prefix, program or public_program(daemon), user=uid, group=uid, extra_groups=[])
