"""The signal task with a system prompt, which a served model must supply."""

from dataclasses import replace

from tests.support.signal_env import Round, Signal

SYSTEM = 'Say the "number", as {{ JSON }} {% raw %}\\ é.'


class Instructed(Round):
    def turn(self):
        turn = super().turn()
        return turn and replace(turn, messages=[{"role": "system", "content": SYSTEM}, *turn.messages])


class InstructedSignal(Signal):
    def start(self, scenario):
        return Instructed(scenario.payload["digit"], self.options.reward)
